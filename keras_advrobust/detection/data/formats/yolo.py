"""Reads YOLO labels: a text file for each image, with a class id and a box in fractions a line."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from keras_advrobust.detection.data.formats.base import (
    LARGEST_FRACTION,
    Label,
    RawImage,
    SplitLabels,
    Splits,
    bounding_box,
    merge_class_ids,
)
from keras_advrobust.detection.data.formats.yolo_config import (
    YoloSet,
    image_folder_of,
    is_label_file,
    label_folder_of,
    locate_path,
    read_class_list,
)
from keras_advrobust.detection.data.image_search import (
    base_name,
    path_variants,
    resolve_image_paths,
    stem_of,
)
from keras_advrobust.detection.data.label_checks import dataset_from_files
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.folders import files_under, is_system_folder
from keras_advrobust.io.images import is_image_name
from keras_advrobust.io.limits import MAX_SMALL_FILE_BYTES
from keras_advrobust.io.names import fold_case
from keras_advrobust.io.path_finder import is_mask_folder
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.split_names import UNSPLIT, guess_split
from keras_advrobust.io.text import parse_number, read_lines
from keras_advrobust.utils.terminal import track

NAME = "YOLO"
_OVERRUN_TOLERANCE = 0.02  # as a fraction of the image's side


@dataclasses.dataclass(frozen=True)
class _Pairs:
    """The images of one folder with their label files, as paths relative to the two folders."""

    image_folder: Path | None  # None if the export came without its images
    label_folder: Path
    labels: list[tuple[str, str | None]]  # each image, and its label file
    unused: list[str]  # label files with no image
    masks: list[str]  # masks and previews, which are left out
    problems: list[Problem]  # the folders that cannot be read

    def label_files(self) -> list[str]:
        names = [name for _, name in self.labels if name] + self.unused
        return [f"{self.label_folder}/{name}" for name in names]


def find_splits(yolo: YoloSet, image_folder: Path | None) -> Splits:
    return {split: _split_labels(yolo, split, image_folder) for split in yolo.splits}


def _split_labels(yolo: YoloSet, split: str, image_folder: Path | None) -> SplitLabels:
    sources = yolo.splits[split]
    pairs = functools.cache(lambda: [_pair_files(yolo, *x) for x in _list_images(sources, yolo)])

    def is_empty() -> bool:
        """A test split often comes without its labels."""
        try:
            files = [file for part in pairs() for _, file in part.labels]
        except UserError:  # raised again if the split is read
            return False
        has_labels = any(part.label_files() for part in pairs())
        return not has_labels and (split == "test" or not files)

    return SplitLabels(
        NAME,
        first_few(sources),
        lambda: _read(yolo, pairs(), split, image_folder),
        lambda: [*sources, *(file for part in pairs() for file in part.label_files())],
        split in ("val", "test") and is_empty(),
        yolo.problems,
    )


def _read(
    yolo: YoloSet, parts: Sequence[_Pairs], split: str, image_folder: Path | None
) -> DetectionSet:
    origin = first_few(yolo.splits[split])
    reader = _LabelReader(yolo, parts)
    images: list[RawImage] = []
    problems: list[Problem] = []
    unlabelled, shared = [], []
    for part in parts:
        own = [
            RawImage(name, (0, 0), reader.read(part, file) if file else [], in_fractions=True)
            for name, file in track(part.labels, "Reading labels", len(part.labels))
        ]
        folder = part.image_folder or image_folder
        problems += resolve_image_paths(own, part.label_folder, folder, split) + part.problems
        images += own
        uses = collections.Counter(file for _, file in set(part.labels))
        for image, (_, file) in zip(own, part.labels, strict=True):
            unlabelled += [image.name] * (not file)
            shared += [image.name] * bool(file and uses[file] > 1)
    unused = [f"{part.label_folder}/{name}" for part in parts for name in part.unused]
    masks = [f"{part.image_folder}/{name}" for part in parts for name in part.masks]
    if images and len(unlabelled) == len(images):
        hint = "Put each one's .txt beside it, or in a labels folder beside the images folder."
        if unused:
            hint = f"The names of {first_few(unused, 1)} do not fit {first_few(unlabelled, 1)}."
        raise UserError(f"No image of {origin} has a label file. {hint}")
    problems += [
        Problem(f"{origin}: {text.format(len(items))}", items)
        for items, text in [
            (unlabelled, "{} images have no label file, and count as background"),
            (unused, "left out {} label files with no image"),
            (masks, "left out {} masks or previews"),
            (shared, "{} images differ only in their suffixes, and share label files"),
            (
                list(reader.with_extras),
                "ignored the confidence or track id that ends lines in {} files",
            ),
            (reader.overruled, f"the names in {yolo.config} overrule the list of classes in"),
        ]
        if items
    ]
    if not reader.classes:
        hint = "Put their names in classes.txt, one a line, or in data.yaml."
        problems.append(Problem(f"{origin}: the classes are known only by their ids", hint=hint))
    elif reader.unnamed:
        raise UserError(
            f"Only some folders of {origin} name their classes. "
            f"Put a classes.txt in {reader.unnamed}."
        )
    ids = {int(label.category) for image in images for label in image.labels}
    classes = reader.classes or {class_id: str(class_id) for class_id in ids}
    return dataset_from_files(origin, dict(sorted(classes.items())), images, problems)


class _LabelReader:
    """Parses label files, and merges the classes of their folders by name.

    labelImg writes a classes.txt in each folder, so an id can mean different classes in different
    folders.
    """

    def __init__(self, yolo: YoloSet, parts: Sequence[_Pairs]) -> None:
        self.classes = dict(yolo.names)
        self.with_extras: dict[str, None] = {}  # files, in order
        self.overruled: list[str] = []  # folders whose own names the config contradicts
        self.unnamed: Path | None = None  # a folder with boxes and no names
        self._yolo, self._parts = yolo, parts
        self._names: dict[Path, dict[int, str]] = {}

    def read(self, part: _Pairs, file: str) -> list[Label]:
        path = part.label_folder / file
        names = self._names_for(path.parent, part.label_folder)
        labels = []
        for number, line in read_lines(path, MAX_SMALL_FILE_BYTES):
            try:
                numbers = [parse_number(word) for word in line.split()]
                kept = numbers[:5] if self._yolo.has_keypoints else self._without_extras(numbers)
                labels.append(_parse_label(kept, names))
            except ValueError as error:
                raise UserError(f"{path}, line {number}: {error}.") from error
            if len(kept) < len(numbers) and not self._yolo.has_keypoints:
                self.with_extras[str(path)] = None
        if labels and not names:
            self.unnamed = path.parent
        elif names and names != self.classes:
            merge_class_ids(self.classes, names, labels)
        return labels

    def _names_for(self, folder: Path, top: Path) -> dict[int, str]:
        if folder not in self._names:
            names, stated = read_class_list(folder), self._yolo.names
            if self._yolo.config and stated:
                if not names.items() <= stated.items():
                    self.overruled.append(str(folder))
                names = stated
            above = stated if folder == top else self._names_for(folder.parent, top)
            self._names[folder] = names or above
        return self._names[folder]

    def _without_extras(self, numbers: list[float]) -> list[float]:
        """Drops the confidence or track id after a box's 4 numbers or a rotated box's 8."""
        has_confidence = len(numbers) == 6 and not numbers[5].is_integer()
        if (
            has_confidence
            and _is_inside_image(*numbers[2:])
            and not _is_inside_image(*numbers[1:5])
        ):
            raise ValueError(
                "it has 6 numbers, and the confidence seems to come before the box. Put it last"
            )
        if len(numbers) == 7 and self._has_confidence_and_track:
            return numbers[:5]
        return numbers[:-1] if len(numbers) in (6, 10) else numbers

    @functools.cached_property
    def _has_confidence_and_track(self) -> bool:
        """Seven numbers are a triangle, unless every such line ends with an integer."""
        files = (Path(file) for part in self._parts for file in part.label_files())
        rows = (
            line.split() for path in files for _, line in read_lines(path, MAX_SMALL_FILE_BYTES)
        )
        return all(len(row) == 6 or (len(row) == 7 and row[6].isdecimal()) for row in rows)


def _parse_label(numbers: list[float], names: dict[int, str]) -> Label:
    """From a class id and a centre and size, or the corners of a polygon or rotated box."""
    class_id, *values = numbers
    if len(values) < 4 or len(values) % 2:
        hint = ". Keypoints need kpt_shape in data.yaml" * (len(values) > 4)
        raise ValueError(
            f"it has {len(numbers)} numbers, not a class id, x, y, width and height{hint}"
        )
    if not (class_id.is_integer() and 0 <= class_id < 2**31):
        raise ValueError(f"{class_id:g} is not a class id")
    if names and class_id not in names:
        raise ValueError(
            f"class {class_id:g} is not among the {len(names)} names, which are numbered from "
            f"{min(names)}"
        )
    if max(values) > LARGEST_FRACTION:
        raise ValueError("the box is in pixels, but YOLO's are in fractions of the image's sides")
    if len(values) > 4:
        return Label(bounding_box(values[::2], values[1::2]), int(class_id))
    x, y, width, height = values
    return Label((y - height / 2, x - width / 2, y + height / 2, x + width / 2), int(class_id))


def _is_inside_image(x: float, y: float, width: float, height: float) -> bool:
    return max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + _OVERRUN_TOLERANCE


def _list_images(sources: Sequence[Path], yolo: YoloSet) -> Iterator[tuple[Path, list[str]]]:
    """Yields each image folder with the names listed from it. An empty list means all."""
    root, listed = yolo.root, collections.defaultdict(list)
    for source in sources:
        if is_image_name(source.name) and not source.is_dir():
            listed[source.parent].append(source.name)
        elif not source.is_file():
            yield image_folder_of(source), []
        else:
            names = collections.defaultdict(list)
            for _, line in read_lines(source):
                names[line.removesuffix(base_name(line))].append(base_name(line))
            for written, own in names.items():
                folder = locate_path(written, [source.parent, root])
                if folder is None:
                    raise UserError(
                        f"{source} lists {written}{own[0]}, but there is no such folder in {root}. "
                        "Correct the paths."
                    )
                listed[image_folder_of(folder)] += own
    yield from listed.items()


def _pair_files(yolo: YoloSet, folder: Path, listed: list[str]) -> _Pairs:
    label_folder = label_folder_of(folder)
    problems: list[Problem] = []
    texts = own = list(files_under(folder, problems.append))
    if label_folder != folder:
        texts = list(files_under(label_folder, problems.append, lambda x: not is_system_folder(x)))
    files = [name for name in texts if is_label_file(label_folder, name)]
    own = sorted((name for name in own if is_image_name(base_name(name))), key=_parts)
    if folder == yolo.root and not listed:  # where a test folder is a split of its own
        own, files = ([n for n in names if not _lies_in(n, _is_split, 1)] for names in (own, files))
    # A folder that lies elsewhere may hold other splits' images too.
    names = listed or own or [name[:-4] for name in files]
    matched = _match_labels(names, files, own)
    masks = [n for n in names if n not in matched and _lies_in(n, is_mask_folder)]
    left_out = set(masks)
    labels = [(name, matched.get(name)) for name in names if name not in left_out]
    unused = [] if listed else sorted(set(files).difference(matched.values()))
    return _Pairs(folder if own else None, label_folder, labels, unused, masks, problems)


def _match_labels(
    images: Sequence[str], files: Sequence[str], present: Sequence[str]
) -> dict[str, str]:
    """Each image's label file. A renamed file is accepted only if the match is one to one."""
    by_stem = {fold_case(name[:-4]): name for name in files} | {name[:-4]: name for name in files}
    found = ((n, by_stem.get(stem_of(n)) or by_stem.get(fold_case(stem_of(n)))) for n in images)
    matched = {name: file for name, file in found if file}
    if len(matched) == len(images):
        return matched
    taken = {fold_case(stem_of(name)) for name in (*present, *matched)}
    spare = [name for name in files if fold_case(name[:-4]) not in taken]
    matched |= _unique_pairs([name for name in images if name not in matched], spare, str)
    if matched:
        return matched
    # Images in subfolders and their labels in one, or the other way round.
    plain = [n for n in images if not _lies_in(n, is_mask_folder) and not _lies_in(n, _is_split)]
    is_flat = any(all("/" not in name for name in names) for names in (plain, spare))
    return _unique_pairs(plain, spare, base_name) if is_flat else {}


def _unique_pairs(
    images: Sequence[str], files: Sequence[str], part: Callable[[str], str]
) -> dict[str, str]:
    by_key = collections.defaultdict(set)
    for name in images:
        for spelling in path_variants(name)[:2] if "%" in name else [name]:
            by_key[fold_case(stem_of(part(spelling)))].add(name)
    candidates = collections.defaultdict(list)
    for file in files:
        keys = (fold_case(stem_of(part(spelling))) for spelling in path_variants(file[:-4]))
        fitting = next(filter(None, map(by_key.get, keys)), set())
        if len(fitting) == 1:
            candidates[min(fitting)].append(file)
    return {name: found[0] for name, found in candidates.items() if len(found) == 1}


def _lies_in(path: str, is_such: Callable[[str], bool], depth: int | None = None) -> bool:
    return any(map(is_such, _parts(path)[:-1][:depth]))


def _is_split(name: str) -> bool:
    return guess_split(name) != UNSPLIT


def _parts(path: str) -> list[str]:
    return path.split("/")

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
    box_around,
    join_classes,
)
from keras_advrobust.detection.data.formats.yolo_config import (
    YoloSet,
    images_of,
    is_label_file,
    labels_of,
    locate,
    names_in,
)
from keras_advrobust.detection.data.image_search import base_name, place_images, spellings, stem_of
from keras_advrobust.detection.data.label_checks import set_from_files
from keras_advrobust.detection.data.label_files import as_problems, files_under, may_hold_data
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.images import is_image_name
from keras_advrobust.io.limits import MAX_SMALL_FILE_BYTES
from keras_advrobust.io.path_finder import folded, holds_derived_images
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.split_names import WHOLE, split_of
from keras_advrobust.io.text import read_lines, to_number
from keras_advrobust.utils.terminal import track


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Paths are text, and start from their folders."""

    image_folder: Path | None  # None if the export came without its images
    label_folder: Path
    labels: list[tuple[str, str | None]]  # each image, and its label file
    unused: list[str]  # label files with no image
    masks: list[str]  # pictures that are no images of the set
    notes: list[str]  # on folders that cannot be read

    def label_files(self) -> list[str]:
        names = [name for _, name in self.labels if name] + self.unused
        return [f"{self.label_folder}/{name}" for name in names]


def pair_up(yolo: YoloSet, split: str) -> list[Pairs]:
    return [_pairs(yolo, *each) for each in _folders(yolo.splits[split], yolo.root)]


def _folders(sources: Sequence[Path], root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each image folder, with the names that a list takes from it, or none for all."""
    listed = collections.defaultdict(list)
    for source in sources:
        if is_image_name(source.name) and not source.is_dir():
            listed[source.parent].append(source.name)
        elif not source.is_file():
            yield images_of(source), []
        else:
            names = collections.defaultdict(list)
            for _, line in read_lines(source):
                names[line.removesuffix(base_name(line))].append(base_name(line))
            for written, own in names.items():
                folder = locate(written, [source.parent, root])
                if folder is None:
                    raise UserError(
                        f"{source} lists {written}{own[0]}, but there is no such folder in {root}. "
                        "Correct the paths."
                    )
                listed[images_of(folder)] += own
    yield from listed.items()


def _pairs(yolo: YoloSet, folder: Path, listed: list[str]) -> Pairs:
    label_folder = labels_of(folder)
    notes: list[str] = []
    own = list(files_under(folder, notes))
    texts = own if label_folder == folder else files_under(label_folder, notes, may_hold_data)
    files = [name for name in texts if is_label_file(label_folder, name)]
    own = sorted((name for name in own if is_image_name(base_name(name))), key=_parts)
    if folder == yolo.root and not listed:  # where a test folder is a split of its own
        own, files = ([n for n in names if not _lies_in(n, _is_split, 1)] for names in (own, files))
    # A folder that lies elsewhere may hold other splits' images too.
    names = listed or own or [name[:-4] for name in files]
    matched = _match(names, files, own)
    masks = [n for n in names if n not in matched and _lies_in(n, holds_derived_images)]
    left_out = set(masks)
    labels = [(name, matched.get(name)) for name in names if name not in left_out]
    unused = [] if listed else sorted(set(files).difference(matched.values()))
    return Pairs(folder if own else None, label_folder, labels, unused, masks, notes)


def _match(images: Sequence[str], files: Sequence[str], present: Sequence[str]) -> dict[str, str]:
    """Each image's label file. One under another name must fit one image, and have no rival."""
    by_stem = {folded(name[:-4]): name for name in files} | {name[:-4]: name for name in files}
    found = ((n, by_stem.get(stem_of(n)) or by_stem.get(folded(stem_of(n)))) for n in images)
    matched = {name: file for name, file in found if file}
    if len(matched) == len(images):
        return matched
    taken = {folded(stem_of(name)) for name in (*present, *matched)}
    spare = [name for name in files if folded(name[:-4]) not in taken]
    matched |= _unique_pairs([name for name in images if name not in matched], spare, str)
    if matched:
        return matched
    # Images in subfolders and their labels in one, or the other way round.
    plain = [
        n for n in images if not _lies_in(n, holds_derived_images) and not _lies_in(n, _is_split)
    ]
    is_flat = any(all("/" not in name for name in names) for names in (plain, spare))
    return _unique_pairs(plain, spare, base_name) if is_flat else {}


def _unique_pairs(
    images: Sequence[str], files: Sequence[str], part: Callable[[str], str]
) -> dict[str, str]:
    by_key = collections.defaultdict(set)
    for name in images:
        for spelling in spellings(name)[:2] if "%" in name else [name]:
            by_key[folded(stem_of(part(spelling)))].add(name)
    claims = collections.defaultdict(list)
    for file in files:
        keys = (folded(stem_of(part(spelling))) for spelling in spellings(file[:-4]))
        fitting = next(filter(None, map(by_key.get, keys)), set())
        if len(fitting) == 1:
            claims[min(fitting)].append(file)
    return {name: claimants[0] for name, claimants in claims.items() if len(claimants) == 1}


def _lies_in(path: str, is_such: Callable[[str], bool], depth: int | None = None) -> bool:
    return any(map(is_such, _parts(path)[:-1][:depth]))


def _is_split(name: str) -> bool:
    return split_of(name) != WHOLE


def _parts(path: str) -> list[str]:
    return path.split("/")


FORMAT = "YOLO"
_SLACK = 0.02  # of an image's side, by which a box may overrun it and still look right


def yolo_splits(yolo: YoloSet, image_folder: Path | None) -> Splits:
    return {split: _split_labels(yolo, split, image_folder) for split in yolo.splits}


def _split_labels(yolo: YoloSet, split: str, image_folder: Path | None) -> SplitLabels:
    sources = yolo.splits[split]
    pairs = functools.cache(lambda: pair_up(yolo, split))

    def is_empty() -> bool:
        """A test split often comes without its labels."""
        try:
            files = [file for part in pairs() for _, file in part.labels]
        except UserError:  # which stops whoever reads the split
            return False
        has_labels = any(part.label_files() for part in pairs())
        return not has_labels and (split == "test" or not files)

    return SplitLabels(
        FORMAT,
        first_few(sources),
        lambda: _read(yolo, pairs(), split, image_folder),
        lambda: [*sources, *(file for part in pairs() for file in part.label_files())],
        split in ("val", "test") and is_empty(),
        yolo.problems,
    )


def _read(
    yolo: YoloSet, parts: Sequence[Pairs], split: str, image_folder: Path | None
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
        problems += place_images(own, part.label_folder, part.image_folder or image_folder, split)
        problems += as_problems(part.notes)
        images += own
        uses = collections.Counter(file for _, file in set(part.labels))
        for image, (_, file) in zip(own, part.labels, strict=True):
            unlabelled += [image.name] * (not file)
            shared += [image.name] * bool(file and uses[file] > 1)
    unused = [f"{part.label_folder}/{name}" for part in parts for name in part.unused]
    masks = [f"{part.image_folder}/{name}" for part in parts for name in part.masks]
    if images and len(unlabelled) == len(images):
        cure = "Put each one's .txt beside it, or in a labels folder beside the images folder."
        if unused:
            cure = f"The names of {first_few(unused, 1)} do not fit {first_few(unlabelled, 1)}."
        raise UserError(f"No image of {origin} has a label file. {cure}")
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
        cure = "Put their names in classes.txt, one a line, or in data.yaml."
        problems.append(Problem(f"{origin}: the classes are known only by their ids", cure=cure))
    elif reader.unnamed:
        raise UserError(
            f"Only some folders of {origin} name their classes. "
            f"Put a classes.txt in {reader.unnamed}."
        )
    ids = {int(label.category) for image in images for label in image.labels}
    classes = reader.classes or {class_id: str(class_id) for class_id in ids}
    return set_from_files(origin, dict(sorted(classes.items())), images, problems)


class _LabelReader:
    """labelImg writes a classes.txt in each folder, in the order in which it met the classes."""

    def __init__(self, yolo: YoloSet, parts: Sequence[Pairs]) -> None:
        self.classes = dict(yolo.names)
        self.with_extras: dict[str, None] = {}  # files, in order
        self.overruled: list[str] = []  # folders whose own names the config contradicts
        self.unnamed: Path | None = None  # a folder with boxes and no names
        self._yolo, self._parts = yolo, parts
        self._names: dict[Path, dict[int, str]] = {}

    def read(self, part: Pairs, file: str) -> list[Label]:
        path = part.label_folder / file
        names = self._names_for(path.parent, part.label_folder)
        labels = []
        for number, line in read_lines(path, MAX_SMALL_FILE_BYTES):
            try:
                numbers = [to_number(word) for word in line.split()]
                kept = numbers[:5] if self._yolo.has_keypoints else self._without_extras(numbers)
                labels.append(_label(kept, names))
            except ValueError as error:
                raise UserError(f"{path}, line {number}: {error}.") from error
            if len(kept) < len(numbers) and not self._yolo.has_keypoints:
                self.with_extras[str(path)] = None
        if labels and not names:
            self.unnamed = path.parent
        elif names and names != self.classes:
            join_classes(self.classes, names, labels)
        return labels

    def _names_for(self, folder: Path, top: Path) -> dict[int, str]:
        if folder not in self._names:
            names, stated = names_in(folder), self._yolo.names
            if self._yolo.config and stated:
                if not names.items() <= stated.items():
                    self.overruled.append(str(folder))
                names = stated
            above = stated if folder == top else self._names_for(folder.parent, top)
            self._names[folder] = names or above
        return self._names[folder]

    def _without_extras(self, numbers: list[float]) -> list[float]:
        """Trackers and detectors add to a box's four numbers, or a rotated one's eight."""
        has_confidence = len(numbers) == 6 and not numbers[5].is_integer()
        if has_confidence and _fits(*numbers[2:]) and not _fits(*numbers[1:5]):
            raise ValueError(
                "it has 6 numbers, and the confidence seems to come before the box. Put it last"
            )
        if len(numbers) == 7 and self._has_confidence_and_track:
            return numbers[:5]
        return numbers[:-1] if len(numbers) in (6, 10) else numbers

    @functools.cached_property
    def _has_confidence_and_track(self) -> bool:
        """Seven numbers are a triangle, unless every such line ends with a whole one."""
        files = (Path(file) for part in self._parts for file in part.label_files())
        rows = (
            line.split() for path in files for _, line in read_lines(path, MAX_SMALL_FILE_BYTES)
        )
        return all(len(row) == 6 or (len(row) == 7 and row[6].isdecimal()) for row in rows)


def _fits(x: float, y: float, width: float, height: float) -> bool:
    return max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + _SLACK


def _label(numbers: list[float], names: dict[int, str]) -> Label:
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
        return Label(box_around(values[::2], values[1::2]), int(class_id))
    x, y, width, height = values
    return Label((y - height / 2, x - width / 2, y + height / 2, x + width / 2), int(class_id))

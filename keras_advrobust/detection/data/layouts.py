"""Works out the label format and the splits of a data path, without reading the images.

Each `_in_*` function returns the splits that it finds in one kind of place, or an empty dict.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from keras_advrobust.detection.data.formats import (
    box_table,
    coco,
    cvat,
    tfrecord,
    voc,
    yolo,
    yolo_config,
)
from keras_advrobust.detection.data.formats.base import SplitLabels, Splits
from keras_advrobust.detection.data.label_files import (
    find_box_files,
    find_unread_files,
    is_label_folder,
)
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io import archives
from keras_advrobust.io.folders import files_in, listing_error, subfolders
from keras_advrobust.io.images import image_names
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.split_names import SPLITS, UNSPLIT, group_by_split, guess_split
from keras_advrobust.utils.files import AnyPath, any_path

_TABLE_SUFFIXES = (".csv", ".tsv")


class LabelFormat(NamedTuple):
    name: str
    suffixes: tuple[str, ...]  # of its label files, in lower case
    matches: Callable[[Path], bool]  # a quick test of a label file's content
    find_splits: Callable[[Path, Path | None], Splits]  # from the labels and the image folder
    per_image: bool = False  # each image has a label file, so `find_splits` takes their folder

    def is_in(self, folder: Path) -> bool:
        return any(map(self.matches, files_in(folder, *self.suffixes)[:10]))


# The first match wins, so put a new format above others with its suffix. YOLO and TFRecords are
# not listed, because they are found by their config, folder names and shard names.
FORMATS = (
    LabelFormat(coco.NAME, (".json",), coco.matches, coco.find_splits),
    LabelFormat(voc.NAME, (".xml",), voc.matches, voc.find_splits, per_image=True),
    LabelFormat(cvat.NAME, (".xml",), cvat.matches, cvat.find_splits),
    LabelFormat(box_table.NAME, _TABLE_SUFFIXES, box_table.matches, box_table.find_splits),
)
FORMAT_NAMES = f"{', '.join(each.name for each in FORMATS)}, {yolo.NAME} or {tfrecord.NAME}"

# A file that matches no format goes to the usual reader of its suffix, which explains the error.
_DEFAULT_READERS: dict[str, Callable[[Path, Path | None], Splits]] = {
    ".json": coco.find_splits,
    ".xml": cvat.find_splits,
    **dict.fromkeys([*_TABLE_SUFFIXES, ".txt"], box_table.find_splits),
}


@dataclasses.dataclass
class Layout:
    """The splits that were found at a data path."""

    data: AnyPath | str
    splits: Splits
    problems: list[Problem]  # of the whole set, such as the label files that no split reads

    @property
    def format(self) -> str:
        return " and ".join(dict.fromkeys(split.format for split in self.splits.values()))

    @property
    def split_names(self) -> list[str]:
        """In the order train, val, test. trainval is left out if there is a train split."""
        names = (name for name in self.splits if name != "trainval" or "train" not in self.splits)
        return sorted(names, key=lambda name: SPLITS.index(name) if name in SPLITS else -1)

    def choose(self, split: str) -> str:
        """The split to read for `split`: itself, trainval for train, or the only one there is."""
        if split in self.splits:
            return split
        if split == "train" and "trainval" in self.splits:
            return "trainval"
        if len(self.splits) > 1:
            raise self.missing_split_error(split)
        return next(iter(self.splits))

    def read(self, split: str) -> DetectionSet:
        """`problems` move to the first split that is read, so that they are reported once."""
        dataset = self.splits[split].read()
        new = [problem for problem in self.problems if problem not in dataset.problems]
        self.problems = []
        return dataclasses.replace(dataset, problems=(*dataset.problems, *new))

    def describe(self, origins: dict[str, str]) -> str:
        """A sentence that gives the format, and where each split's labels come from."""
        if list(origins) == [UNSPLIT]:
            return f"The labels are {self.format}, with no splits: {origins[UNSPLIT]}."
        sources = "; ".join(f"{name} from {origin}" for name, origin in origins.items())
        return f"The labels are {self.format}: {sources}."

    def missing_split_error(self, split: str) -> UserError:
        return UserError(f"{self.data} has no split '{split}', only: {', '.join(self.splits)}.")


def find_layout(data: AnyPath | str, images: AnyPath | None = None) -> Layout:
    """`data` is a file, a folder or an archive. TFRecords may also be in a bucket or a pattern."""
    if images is not None and not (isinstance(images, Path) and images.is_dir()):
        raise UserError(f"The image folder {images} does not exist on this computer.")
    path = any_path(data)
    if not isinstance(path, Path) or not path.exists():
        shards = tfrecord.find_shards(path)
        splits = tfrecord.find_splits(shards, is_whole_folder=path.is_dir())
        read = {shard for split in splits.values() for shard in split.files()}
        return _make_layout(data, splits, [shard for shard in shards if shard not in read], [])
    if archives.is_archive(path):
        path = archives.unpack_to_temp(path)
    folder: Path | None
    if path.is_dir():
        splits, folder = _in_folder(path, images), path
    else:
        splits, folder = _in_file(path, images), _folder_of_config(path)
    unread, problems = find_unread_files(folder, splits) if folder else ([], [])
    if not splits:
        others = [Problem("These files are in no such format or layout", unread)] if unread else []
        text = f"Found no labels in {data}. Give {FORMAT_NAMES}, or their folder."
        raise UserError(" ".join(map(str, [text, *others, *problems[:3]])))
    return _make_layout(data, splits, unread, problems)


def has_labels(data: AnyPath | str) -> bool:
    """Whether `data` is detection data, and not a folder or an index of CT scans."""
    path = any_path(data)
    if not isinstance(path, Path):
        return True
    if path.is_dir():
        return bool(_in_folder(path, None))
    if path.is_file() and path.suffix.lower() in (*_TABLE_SUFFIXES, ".txt"):
        return bool(_format_of(path)) or box_table.matches(path) or box_table.is_headerless(path)
    return True


def _make_layout(
    data: AnyPath | str, splits: Splits, unread: list[str], problems: list[Problem]
) -> Layout:
    """Drops an empty val or test split, and adds the problems of the whole set."""
    for split in splits.values():
        problems += [problem for problem in split.problems if problem not in problems]
    empty = [name for name in ("val", "test") if name in splits and splits[name].is_empty]
    if len(empty) < len(splits):
        for name in empty:
            text = f"The {name} split has no labels, and the set is read without it"
            problems.append(Problem(text, [splits.pop(name).origin]))
    if unread:
        text = f"Left out {len(unread)} label files or lists that belong to none of the splits"
        problems.append(
            Problem(text, unread, "To use one, add it to a split or give it as the data.")
        )
    return Layout(data, splits, problems)


def _folder_of_config(path: Path) -> Path | None:
    """A YOLO config stands for its set's folder. Any other file stands only for itself."""
    if path.suffix.lower() not in yolo_config.CONFIG_SUFFIXES:
        return None
    config = yolo_config.read_config(path)
    sources = [source for each in config.splits.values() for source in each]
    return config.root if any(source.is_relative_to(config.root) for source in sources) else None


def _format_of(path: Path) -> LabelFormat | None:
    formats = (x for x in FORMATS if not x.per_image and path.name.lower().endswith(x.suffixes))
    return next((each for each in formats if each.matches(path)), None)


def _in_file(path: Path, images: Path | None) -> Splits:
    suffix = path.suffix.lower()
    if label_format := _format_of(path):
        return label_format.find_splits(path, images)
    if suffix in _DEFAULT_READERS:
        return _DEFAULT_READERS[suffix](path, images)
    if suffix in yolo_config.CONFIG_SUFFIXES:
        return yolo.find_splits(yolo_config.read_config(path), images)
    return tfrecord.find_splits([str(path)]) if tfrecord.is_record_name(path.name) else {}


def _in_folder(folder: Path, images: Path | None) -> Splits:
    if config := yolo_config.find_config(folder):
        return _in_file(config, images)
    annotations = next((c for c in subfolders(folder) if c.name.lower() == "annotations"), None)
    rest = _in_folder(annotations, images) if annotations else {}
    if rest and UNSPLIT not in rest:
        return rest
    named = _in_split_folders(folder, images)
    if "train" in named or "trainval" in named:
        return named
    rest = rest or _in_label_files(folder, images) or _in_other_folders(folder, images, bool(named))
    if named and UNSPLIT in rest:  # labels beside a val or test folder are for training
        rest["train"] = rest.pop(UNSPLIT)
    return rest | named


def _in_split_folders(folder: Path, images: Path | None) -> Splits:
    named = [child for child in subfolders(folder) if guess_split(child.name) != UNSPLIT]
    found = {child: inner for child in named if (inner := _in_folder(child, images))}
    if len(found) == 1 and len(only := next(iter(found.values()))) > 1:
        return only  # a whole set in a folder such as training_data
    splits: Splits = {}
    for split, children in group_by_split(found).items():
        sets = [labels for child in children for labels in found[child].values()]
        if len(sets) > 1:
            raise UserError(
                f"{folder} holds several {split} sets: "
                f"{first_few([each.origin for each in sets])}. Give one, or rename the rest."
            )
        splits[split] = sets[0]
    return splits


def _in_label_files(folder: Path, images: Path | None) -> Splits:
    for each in FORMATS:
        if each.per_image and each.is_in(folder):
            return each.find_splits(folder, images)
    if shards := tfrecord.shards_in(folder):
        return tfrecord.find_splits(shards, is_whole_folder=True)
    for each in FORMATS:
        files = [] if each.per_image else files_in(folder, *each.suffixes)
        if files := list(filter(each.matches, files)):
            if each.name == coco.NAME:  # COCO's own folder also holds captions and keypoints
                files = [path for path in files if path.name.startswith("instances")] or files
            return _in_files(files, images)
    return {}


def _in_files(files: list[Path], images: Path | None) -> Splits:
    """Assigns the label files of one folder to splits by their names.

    Beside test.json, labels.json is the training split, unless there is a train.json too. A CVAT
    project's subsets with other names, such as instances_default.json, always join it.
    """
    if len(files) == 1:
        return _in_file(files[0], images)

    def is_subset(path: Path) -> bool:
        return path.suffix.lower() == ".json" and coco.is_cvat_subset(path, files, images)

    groups = group_by_split(files)
    joining = []
    if len(groups) > 1 and (unnamed := groups.pop(UNSPLIT, [])):
        joining = list(filter(is_subset, unnamed))
        groups.setdefault("train", joining or unnamed)
        joining = [path for path in joining if path not in groups["train"]]
    splits = {}
    for split, paths in groups.items():
        extra = joining if split == "train" else []
        if (len(paths) > 1 and all(map(is_subset, paths))) or (len(paths) == 1 and extra):
            splits[split] = coco.split_labels(paths + extra, images)
        else:
            splits[split] = _single_split(paths, images)
    return splits


def _single_split(paths: list[Path], images: Path | None) -> SplitLabels:
    """The one split in `paths`. An error is raised only when that split is read."""
    try:
        sets = [labels for path in paths for labels in _in_file(path, images).values()]
        if len(sets) == 1:
            return sets[0]
        failure = UserError(f"Several sets could be meant by {first_few(paths)}. Give one file.")
    except UserError as error:
        failure = error

    def fail() -> NoReturn:
        raise failure

    return SplitLabels(paths[0].suffix[1:].upper(), first_few(paths), fail, lambda: [])


def _in_other_folders(folder: Path, images: Path | None, has_splits: bool) -> Splits:
    if yolo_set := yolo_config.infer_from_folders(folder):
        return yolo.find_splits(yolo_set, images)
    if tables := list(filter(box_table.is_headerless, files_in(folder, *_TABLE_SUFFIXES))):
        return _in_files(tables, images)
    unnamed = group_by_split(subfolders(folder)).get(UNSPLIT, [])
    children = [c for c in unnamed if not listing_error(c)]
    # Subfolders of per-image labels come first, then an images folder, then any other.
    for places in (
        (child for child in children if any(x.per_image and x.is_in(child) for x in FORMATS)),
        (child for child in children if child.name.lower() == "images"),
        (child for child in children if len(children) == 1 or any(find_box_files(child))),
    ):
        found = {place: inner for place in places if (inner := _in_folder(place, images))}
        if len(found) > 1:
            return _in_parts(folder, found, images, has_splits)
        for place, splits in found.items():
            if is_label_folder(folder) and UNSPLIT in splits and splits[UNSPLIT].format == voc.NAME:
                return voc.find_splits(folder, images, [place])
            return splits
    return {}


def _in_parts(
    folder: Path, found: dict[Path, Splits], images: Path | None, has_splits: bool
) -> Splits:
    """Joins subfolders with a label file for each image, such as one folder a day, into one set."""
    parts, formats = list(found), {x.format for splits in found.values() for x in splits.values()}
    are_parts = is_label_folder(folder) or all(map(image_names, parts))
    if are_parts and all(list(splits) == [UNSPLIT] for splits in found.values()):
        if formats == {voc.NAME}:
            return voc.find_splits(folder, images, parts)
        if formats == {yolo.NAME} and (yolo_set := yolo_config.infer_from_folders(folder, parts)):
            return yolo.find_splits(yolo_set, images)
    if has_splits:  # the splits are read, and these folders are reported as unread
        return {}
    raise UserError(f"Several folders could be meant: {first_few(parts)}. Give one of them.")

"""Works out the format and the splits of whatever `--data` names."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from keras_advrobust.detection.data.formats import tfrecord, voc, yolo, yolo_config
from keras_advrobust.detection.data.formats.base import SplitLabels, Splits, root_tag
from keras_advrobust.detection.data.formats.box_table import (
    is_bare_table,
    is_box_table,
    table_splits,
)
from keras_advrobust.detection.data.formats.coco import coco_labels, is_cvat_subset, may_be_coco
from keras_advrobust.detection.data.formats.cvat import cvat_splits
from keras_advrobust.detection.data.formats.tfrecord import record_splits
from keras_advrobust.detection.data.label_files import (
    box_files,
    files_in,
    image_names,
    is_label_folder,
    listing_fault,
    subfolders,
    unread_files,
)
from keras_advrobust.detection.data.samples import DetectionSet, Readers
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io import archives
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.split_names import SPLITS, WHOLE, by_split, split_of
from keras_advrobust.utils.files import AnyPath, any_path
from keras_advrobust.utils.terminal import log

LABEL_FORMATS = "COCO JSON, Pascal VOC, YOLO, CVAT XML, CSV or TFRecords"
_TABLE_SUFFIXES = (".csv", ".tsv")


@dataclasses.dataclass(frozen=True)
class Layout:
    splits: Splits
    problems: list[Problem]  # of the whole set, such as the label files that no split reads

    @property
    def format(self) -> str:
        return " and ".join(dict.fromkeys(split.format for split in self.splits.values()))

    def readers(self) -> Readers:
        """The whole set's problems come with the first split that is read, so as to come once."""
        untold = list(self.problems)

        def read(split: SplitLabels) -> DetectionSet:
            dataset = split.read()
            new = [problem for problem in untold if problem not in dataset.problems]
            untold.clear()
            return dataclasses.replace(dataset, problems=(*dataset.problems, *new))

        return {name: functools.partial(read, split) for name, split in self.splits.items()}


def describe(form: str, origins: dict[str, str]) -> str:
    """A sentence that gives the format, and where each split's labels come from."""
    if list(origins) == [WHOLE]:
        return f"The labels are {form}, with no splits: {origins[WHOLE]}."
    order = sorted(origins, key=lambda name: SPLITS.index(name) if name in SPLITS else -1)
    return f"The labels are {form}: {'; '.join(f'{name} from {origins[name]}' for name in order)}."


def find_splits(data: AnyPath | str, images: AnyPath | None = None) -> Readers:
    """A reader for each split at `data`. Says which format and splits it found."""
    layout = find_layout(data, images)
    origins = {name: split.origin for name, split in layout.splits.items()}
    if "train" in origins:
        origins.pop("trainval", None)
    log.info(describe(layout.format, origins))
    return layout.readers()


def find_layout(data: AnyPath | str, images: AnyPath | None = None) -> Layout:
    """`data` may be a bucket's path if it holds TFRecords."""
    if images is not None and not (isinstance(images, Path) and images.is_dir()):
        raise UserError(f"The image folder {images} does not exist on this computer.")
    path = any_path(data)
    if not isinstance(path, Path) or not path.exists():
        shards = tfrecord.find_shards(path)
        splits = record_splits(shards, is_whole_folder=path.is_dir())
        read = {shard for split in splits.values() for shard in split.files()}
        return _layout(splits, [shard for shard in shards if shard not in read], [])
    if archives.is_archive(path):
        path = archives.unpacked(path)
    folder: Path | None
    if path.is_dir():
        splits, folder = _in_folder(path, images), path
    else:
        splits, folder = _in_file(path, images), _folder_of_config(path)
    unread, problems = unread_files(folder, splits) if folder else ([], [])
    if not splits:
        others = [Problem("These files are in no such format or layout", unread)] if unread else []
        text = f"Found no labels in {data}. Give {LABEL_FORMATS}, or their folder."
        raise UserError(" ".join(map(str, [text, *others, *problems[:3]])))
    return _layout(splits, unread, problems)


def has_labels(data: AnyPath | str) -> bool:
    """Whether `data` is for `find_splits` to read, or to explain."""
    path = any_path(data)
    if not isinstance(path, Path):
        return True
    if path.is_dir():
        return bool(_in_folder(path, None))
    if path.is_file() and path.suffix.lower() in (*_TABLE_SUFFIXES, ".txt"):
        return is_box_table(path) or is_bare_table(path)
    return True


def _layout(splits: Splits, unread: list[str], problems: list[Problem]) -> Layout:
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
    return Layout(splits, problems)


def _folder_of_config(path: Path) -> Path | None:
    """A YOLO config stands for its set's folder. Any other file stands only for itself."""
    if path.suffix.lower() not in yolo_config.CONFIG_SUFFIXES:
        return None
    config = yolo_config.read_config(path)
    sources = [source for each in config.splits.values() for source in each]
    return config.root if any(source.is_relative_to(config.root) for source in sources) else None


def _in_file(path: Path, images: Path | None) -> Splits:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return {split_of(path.name): coco_labels([path], images)}
    if suffix == ".xml":
        return cvat_splits(path, images)
    if suffix in (*_TABLE_SUFFIXES, ".txt"):
        return table_splits(path, images)
    if suffix in yolo_config.CONFIG_SUFFIXES:
        return yolo.yolo_splits(yolo_config.read_config(path), images)
    return record_splits([str(path)]) if tfrecord.is_record_name(path.name) else {}


def _in_folder(folder: Path, images: Path | None) -> Splits:
    if config := yolo_config.find_config(folder):
        return _in_file(config, images)
    annotations = next((c for c in subfolders(folder) if c.name.lower() == "annotations"), None)
    rest = _in_folder(annotations, images) if annotations else {}
    if rest and WHOLE not in rest:
        return rest
    named = _in_split_folders(folder, images)
    if "train" in named or "trainval" in named:
        return named
    rest = rest or _in_label_files(folder, images) or _in_other_folders(folder, images, bool(named))
    if named and WHOLE in rest:  # or the test folder beside it would pass for the whole set
        rest["train"] = rest.pop(WHOLE)
    return rest | named


def _in_split_folders(folder: Path, images: Path | None) -> Splits:
    named = [child for child in subfolders(folder) if split_of(child.name) != WHOLE]
    found = {child: inner for child in named if (inner := _in_folder(child, images))}
    if len(found) == 1 and len(only := next(iter(found.values()))) > 1:
        return only  # a whole set in a folder such as training_data
    splits: Splits = {}
    for split, children in by_split(found).items():
        sets = [labels for child in children for labels in found[child].values()]
        if len(sets) > 1:
            raise UserError(
                f"{folder} holds several {split} sets: "
                f"{first_few([each.origin for each in sets])}. Give one, or rename the rest."
            )
        splits[split] = sets[0]
    return splits


def _in_label_files(folder: Path, images: Path | None) -> Splits:
    if voc.holds_voc(folder):
        return voc.voc_splits(folder, images)
    if shards := tfrecord.shards_in(folder):
        return record_splits(shards, is_whole_folder=True)
    documents = [path for path in files_in(folder, ".json") if may_be_coco(path)]
    return _in_files(
        # COCO's own folder also holds captions and keypoints.
        [path for path in documents if path.name.startswith("instances")]
        or documents
        or [path for path in files_in(folder, ".xml") if root_tag(path) == "annotations"]
        or [path for path in files_in(folder, *_TABLE_SUFFIXES) if is_box_table(path)],
        images,
    )


def _in_files(files: list[Path], images: Path | None) -> Splits:
    """Beside files that name a split, those that name none are for training, unless others are.

    A CVAT project's subsets with other names always are.
    """
    if len(files) == 1:
        return _in_file(files[0], images)

    def is_subset(path: Path) -> bool:
        return path.suffix.lower() == ".json" and is_cvat_subset(path, files, images)

    groups = by_split(files)
    joining = []
    if len(groups) > 1 and (unnamed := groups.pop(WHOLE, [])):
        joining = list(filter(is_subset, unnamed))
        groups.setdefault("train", joining or unnamed)
        joining = [path for path in joining if path not in groups["train"]]
    splits = {}
    for split, paths in groups.items():
        extra = joining if split == "train" else []
        if (len(paths) > 1 and all(map(is_subset, paths))) or (len(paths) == 1 and extra):
            splits[split] = coco_labels(paths + extra, images)
        else:
            splits[split] = _only_set(paths, images)
    return splits


def _only_set(paths: list[Path], images: Path | None) -> SplitLabels:
    """A fault stops only those who read this split."""
    try:
        sets = [labels for path in paths for labels in _in_file(path, images).values()]
        if len(sets) == 1:
            return sets[0]
        fault = UserError(f"Several sets could be meant by {first_few(paths)}. Give one file.")
    except UserError as error:
        fault = error

    def refuse() -> NoReturn:
        raise fault

    return SplitLabels(paths[0].suffix[1:].upper(), first_few(paths), refuse, lambda: [])


def _in_other_folders(folder: Path, images: Path | None, has_splits: bool) -> Splits:
    if plain := yolo_config.plain_yolo_set(folder):
        return yolo.yolo_splits(plain, images)
    if tables := list(filter(is_bare_table, files_in(folder, *_TABLE_SUFFIXES))):
        return _in_files(tables, images)
    children = [c for c in by_split(subfolders(folder)).get(WHOLE, []) if not listing_fault(c)]
    # XML in a subfolder, then an images folder with the labels beside the images, then any other.
    for places in (
        filter(voc.holds_voc, children),
        (child for child in children if child.name.lower() == "images"),
        (child for child in children if len(children) == 1 or any(box_files(child))),
    ):
        found = {place: inner for place in places if (inner := _in_folder(place, images))}
        if len(found) > 1:
            return _in_batches(folder, found, images, has_splits)
        for place, splits in found.items():
            is_batch = is_label_folder(folder) and _formats([splits]) == {voc.FORMAT}
            return (
                voc.voc_splits(folder, images, [place]) if is_batch and WHOLE in splits else splits
            )
    return {}


def _in_batches(
    folder: Path, found: dict[Path, Splits], images: Path | None, has_splits: bool
) -> Splits:
    """Folders of one day's or one class's images, with a label file for each, make one set."""
    parts, formats = list(found), _formats(list(found.values()))
    are_batches = is_label_folder(folder) or all(map(image_names, parts))
    if are_batches and all(list(splits) == [WHOLE] for splits in found.values()):
        if formats == {voc.FORMAT}:
            return voc.voc_splits(folder, images, parts)
        if formats == {yolo.FORMAT} and (plain := yolo_config.plain_yolo_set(folder, parts)):
            return yolo.yolo_splits(plain, images)
    if has_splits:  # which are read, while these are named
        return {}
    raise UserError(f"Several folders could be meant: {first_few(parts)}. Give one of them.")


def _formats(found: Sequence[Splits]) -> set[str]:
    return {split.format for splits in found for split in splits.values()}

"""Works out the format and the splits of whatever `--data` names."""

import collections
import functools
import glob
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from keras_advrobust.detection.data.coco import read_coco
from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.split_names import SPLIT_WORDS, WHOLE, split_of
from keras_advrobust.detection.data.tfrecord import read_tfrecords
from keras_advrobust.detection.data.voc import list_annotations, read_voc
from keras_advrobust.errors import UserError, first_few

Readers = dict[str, Callable[[], DetectionSet]]

_RECORD_NAME = re.compile(r"\.(tfrecords?|tfrec|record)(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)


def find_splits(path: Path, images: Path | None = None) -> Readers:
    """A reader for each split at `path`. Nothing is read until one is called."""
    if images is not None and not images.is_dir():
        raise UserError(f"The image folder {images} does not exist.")
    if path.is_dir():
        readers = _in_folder(path, images)
    elif path.is_file():
        readers = _in_file(path, images)
    else:
        shards = sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207 (the pattern is absolute)
        if not shards:
            raise UserError(f"The data {path} does not exist.")
        readers = {split_of(path.name): functools.partial(read_tfrecords, shards)}
    if not readers:
        raise UserError(
            f"Found no labels in {path}. Give a COCO JSON file, a Pascal VOC folder, TFRecords, "
            "or a folder that holds them."
        )
    return readers


def has_labels(path: Path) -> bool:
    """Whether `path` is for `find_splits` to read, or to explain."""
    if path.is_dir():
        return bool(_in_folder(path, None))
    return not path.is_file() or bool(_in_file(path, None))


def _in_file(path: Path, images: Path | None) -> Readers:
    if path.suffix.lower() == ".json":
        return {split_of(path.name): functools.partial(read_coco, path, images)}
    if _RECORD_NAME.search(path.name):
        return {split_of(path.name): functools.partial(read_tfrecords, [path])}
    return {}


def _in_folder(folder: Path, images: Path | None) -> Readers:
    annotations = _child(folder, "annotations") or folder
    files = [
        path
        for place in dict.fromkeys([annotations, folder])
        for path in sorted(place.iterdir())
        if path.is_file() and not path.name.startswith(".")
    ]
    if annotations == folder and (readers := _in_split_folders(folder, images)):
        return readers
    if list_annotations(annotations):
        return _voc_splits(folder, annotations, images)
    documents = [path for path in files if path.suffix.lower() == ".json"]
    # COCO's own folder also holds captions and keypoints.
    documents = [path for path in documents if path.name.startswith("instances")] or documents
    records = [path for path in files if _RECORD_NAME.search(path.name)]
    if records:
        groups = _label_files_by_split(records).items()
        return {split: functools.partial(read_tfrecords, shards) for split, shards in groups}
    groups = _label_files_by_split(documents).items()
    return {split: functools.partial(_read_only_one, paths, images) for split, paths in groups}


def _in_split_folders(folder: Path, images: Path | None) -> Readers:
    readers: Readers = {}
    for split, children in _child_splits(folder).items():
        found = [reader for child in children for reader in _in_folder(child, images).values()]
        if len(found) > 1:
            raise UserError(f"{folder} holds several {split} sets. Give one, or rename the rest.")
        if found:
            readers[split] = found[0]
    return readers


def _voc_splits(folder: Path, annotations: Path, images: Path | None) -> Readers:
    root = folder.resolve().parent if folder.name.lower() == "annotations" else folder
    image_folder = images or _child(root, "jpegimages") or _child(root, "images") or folder
    image_sets = _child(root, "imagesets")
    lists = sorted((_child(image_sets, "main") or image_sets).iterdir()) if image_sets else []
    read = functools.partial(read_voc, annotations, image_folder)
    return {
        SPLIT_WORDS[path.stem.lower()]: functools.partial(read, path)
        for path in lists
        if path.stem.lower() in SPLIT_WORDS and path.stat().st_size
    } or {WHOLE: read}


def _read_only_one(paths: list[Path], images: Path | None) -> DetectionSet:
    if len(paths) > 1:
        raise UserError(f"Several files could be meant: {first_few(paths)}. Give one of them.")
    return read_coco(paths[0], images)


def _by_split(paths: Iterable[Path]) -> dict[str, list[Path]]:
    groups = collections.defaultdict(list)
    for path in paths:
        groups[split_of(path.name)].append(path)
    return dict(groups)


def _label_files_by_split(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Beside files that name a split, those that name none are for training, unless others are."""
    groups = _by_split(paths)
    if len(groups) > 1 and WHOLE in groups:
        groups.setdefault("train", groups.pop(WHOLE))
    return groups


def _child_splits(folder: Path) -> dict[str, list[Path]]:
    groups = _by_split(child for child in sorted(folder.iterdir()) if child.is_dir())
    return {split: children for split, children in groups.items() if split != WHOLE}


def _child(folder: Path, name: str) -> Path | None:
    """The subfolder of that name in any letter case."""
    matches = (child for child in folder.iterdir() if child.name.lower() == name and child.is_dir())
    return next(matches, None)

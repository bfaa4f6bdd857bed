"""Works out the format and the splits of whatever `--data` names."""

import atexit
import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from keras_advrobust.detection.data import record_files, yolo_config
from keras_advrobust.detection.data.box_table import is_box_table, table_splits
from keras_advrobust.detection.data.coco import may_be_coco, read_coco
from keras_advrobust.detection.data.cvat import cvat_splits
from keras_advrobust.detection.data.dataset import DetectionSet, Readers
from keras_advrobust.detection.data.folders import files_in, subfolder, subfolders
from keras_advrobust.detection.data.tfrecord import record_splits
from keras_advrobust.detection.data.voc import holds_voc, voc_splits
from keras_advrobust.detection.data.xml_files import root_tag
from keras_advrobust.detection.data.yolo import read_yolo
from keras_advrobust.detection.data.yolo_folders import YoloSet
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.files import AnyPath, any_path
from keras_advrobust.reading import archives
from keras_advrobust.reading.split_names import WHOLE, by_split, label_files_by_split, split_of

LABEL_FORMATS = "COCO JSON, Pascal VOC, YOLO, CVAT XML, CSV or TFRecords"
_TABLE_SUFFIXES = (".csv", ".tsv")


def find_splits(data: AnyPath | str, images: AnyPath | None = None) -> Readers:
    """A reader for each split at `data`, which may be a bucket's path if it holds TFRecords."""
    if images is not None and not (isinstance(images, Path) and images.is_dir()):
        raise UserError(f"The image folder {images} does not exist on this computer.")
    path = any_path(data)
    if not isinstance(path, Path) or not path.exists():
        return record_splits(record_files.find_shards(path), is_whole_folder=path.is_dir())
    if archives.is_archive(path):
        path = _unpacked(path)
    readers = _in_folder(path, images) if path.is_dir() else _in_file(path, images)
    if not readers:
        raise UserError(f"Found no labels in {data}. Give {LABEL_FORMATS}, or their folder.")
    return readers


def has_labels(data: AnyPath | str) -> bool:
    """Whether `data` is for `find_splits` to read, or to explain."""
    path = any_path(data)
    if not isinstance(path, Path):
        return True
    if path.is_dir():
        return bool(_in_folder(path, None))
    if path.is_file() and path.suffix.lower() in (*_TABLE_SUFFIXES, ".txt"):
        return is_box_table(path)
    return True


def _in_file(path: Path, images: Path | None) -> Readers:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return {split_of(path.name): functools.partial(read_coco, path, images)}
    if suffix == ".xml":
        return cvat_splits(path, images)
    if suffix in (*_TABLE_SUFFIXES, ".txt"):
        return table_splits(path, images)
    if suffix in yolo_config.CONFIG_SUFFIXES:
        return _yolo_splits(yolo_config.read_config(path), images)
    return record_splits([str(path)]) if record_files.is_record_name(path.name) else {}


def _in_folder(folder: Path, images: Path | None) -> Readers:
    if config := yolo_config.find_config(folder):
        return _in_file(config, images)
    annotations = subfolder(folder, "annotations")
    rest = _in_folder(annotations, images) if annotations else {}
    if rest and WHOLE not in rest:
        return rest
    named = _in_split_folders(folder, images)
    if "train" in named or "trainval" in named:
        return named
    rest = rest or _in_label_files(folder, images) or _in_other_folders(folder, images)
    if named and WHOLE in rest:  # or the test folder beside it would pass for the whole set
        rest["train"] = rest.pop(WHOLE)
    return rest | named


def _in_split_folders(folder: Path, images: Path | None) -> Readers:
    readers: Readers = {}
    for split, children in by_split(subfolders(folder)).items():
        if split == WHOLE:
            continue
        found = [reader for child in children for reader in _in_folder(child, images).values()]
        if len(found) > 1:
            raise UserError(f"{folder} holds several {split} sets. Give one, or rename the rest.")
        if found:
            readers[split] = found[0]
    return readers


def _in_label_files(folder: Path, images: Path | None) -> Readers:
    if holds_voc(folder):
        return voc_splits(folder, images)
    if shards := record_files.shards_in(folder):
        return record_splits(shards, is_whole_folder=True)
    documents = [path for path in files_in(folder, ".json") if may_be_coco(path)]
    files = (
        # COCO's own folder also holds captions and keypoints.
        [path for path in documents if path.name.startswith("instances")]
        or documents
        or [path for path in files_in(folder, ".xml") if root_tag(path) == "annotations"]
        or [path for path in files_in(folder, *_TABLE_SUFFIXES) if is_box_table(path)]
    )
    if len(files) == 1:
        return _in_file(files[0], images)
    groups = label_files_by_split(files)
    return {split: _only_reader(paths, images) for split, paths in groups.items()}


def _in_other_folders(folder: Path, images: Path | None) -> Readers:
    if yolo := yolo_config.plain_yolo_set(folder):
        return _yolo_splits(yolo, images)
    children = by_split(subfolders(folder)).get(WHOLE, [])
    with_xml = [child for child in children if holds_voc(child)]
    if len(with_xml) > 1:
        raise UserError(f"Several folders could be meant: {first_few(with_xml)}. Give one of them.")
    if with_xml:
        return voc_splits(with_xml[0], images)
    # An archive's only folder, or images/train with the labels beside the images.
    inner = children[0] if len(children) == 1 else subfolder(folder, "images")
    return _in_folder(inner, images) if inner and inner.resolve() != folder.resolve() else {}


def _yolo_splits(yolo: YoloSet, images: Path | None) -> Readers:
    return {split: functools.partial(read_yolo, yolo, split, images) for split in yolo.splits}


def _only_reader(paths: list[Path], images: Path | None) -> Callable[[], DetectionSet]:
    def read() -> DetectionSet:
        readers = [reader for path in paths for reader in _in_file(path, images).values()]
        if len(readers) != 1:
            raise UserError(f"Several sets could be meant by {first_few(paths)}. Give one file.")
        return readers[0]()

    return read


def _unpacked(archive: Path) -> Path:
    """A folder that lasts as long as the process."""
    scratch = tempfile.mkdtemp(prefix="keras-advrobust-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    # Deep enough that the search for images nearby never reaches other temporary folders.
    folder = Path(scratch, "unpacked", "from", archive.name)
    folder.mkdir(parents=True)
    archives.unpack(archive, folder)
    return folder

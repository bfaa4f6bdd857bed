"""Reads and writes TFRecords, with the keys of the Object Detection API and the Model Garden.

Files are accessed through tf.io.gfile, so that they may be in a bucket.
"""

import contextlib
import functools
import io
import itertools
import math
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from keras_advrobust.detection.data.formats.base import (
    LARGEST_FRACTION,
    ImageInfo,
    Label,
    RawImage,
    SplitLabels,
    Splits,
    read_image_info,
)
from keras_advrobust.detection.data.label_checks import build_dataset
from keras_advrobust.detection.data.samples import (
    DetectionSet,
    LabelledImage,
    RecordSource,
    joint_class_ids,
)
from keras_advrobust.errors import UserError
from keras_advrobust.io.folders import list_folder
from keras_advrobust.io.names import clean_name
from keras_advrobust.io.split_names import group_label_files
from keras_advrobust.utils.files import SCRATCH_PREFIX, AnyPath, gfile
from keras_advrobust.utils.terminal import track

NAME = "TFRecords"
_OTHER_LABELS = (".json", ".xml", ".csv", ".txt", ".yaml", ".yml", ".data", ".zip", ".pbtxt")
_RECORD_NAME = re.compile(r"\.(tfrecords?|tfrec|record)(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"\d+-of-(\d+)")
_CORNERS = ("ymin", "xmin", "ymax", "xmax")
_IMAGES_PER_SHARD = 512  # about 80 MB of COCO


def find_splits(shards: Sequence[str], is_whole_folder: bool = False) -> Splits:
    """Groups shards by name. Those of a whole folder must be complete, unlike a pattern's."""
    return {
        split: SplitLabels(
            NAME,
            _origin(group),
            functools.partial(_read, group, is_whole_folder),
            group.copy,
        )
        for split, group in group_label_files(shards).items()
    }


def find_shards(data: AnyPath) -> list[str]:
    """The files of a pattern, or of a file or folder in a bucket."""
    if data.is_dir():
        shards = shards_in(data)
    else:
        matches = []
        with gfile(data) as files, contextlib.suppress(tf.errors.NotFoundError):
            matches = sorted(files.glob(str(data)))
        if not matches:
            raise UserError(f"The data {data} does not exist.")
        shards = [path for path in matches if not path.lower().endswith(_OTHER_LABELS)]
    if not shards:
        raise UserError(
            f"{data} holds no TFRecords, and only they can be read from a bucket or by a pattern. "
            "Give a file or folder on this computer, or convert it with check_data `tfrecords`."
        )
    return shards


def shards_in(folder: AnyPath) -> list[str]:
    if isinstance(folder, Path):
        names = list_folder(folder).files
    else:
        with gfile(folder) as files:
            names = sorted(files.listdir(str(folder)))
    return [str(folder / name) for name in names if is_record_name(name)]


def is_record_name(name: str) -> bool:
    return bool(_RECORD_NAME.search(name)) and not name.startswith(".")


def write_records(splits: Mapping[str, DetectionSet], folder: AnyPath) -> list[str]:
    """Writes files such as train-00000-of-00004.tfrecord, and returns their paths.

    They get their names only when all are written. The images keep their bytes and keys.
    """
    require_no_records(folder)
    ids = joint_class_ids(splits.values())
    drafts: dict[str, str] = {}
    with gfile(folder), contextlib.ExitStack() as cleanup:
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(f"{SCRATCH_PREFIX}*.tfrecord"):  # of a process that was killed
            _remove(str(leftover))
        for split, dataset in splits.items():
            names = list(dataset.classes.values())
            # Shuffled, because training mixes only a few shards at a time.
            shuffled = dataset.source.read(tf.constant([0, 0], tf.int64)).as_numpy_iterator()
            items = track(shuffled, f"Writing {split}", len(dataset))
            count = math.ceil(len(dataset) / _IMAGES_PER_SHARD)
            for shard in range(count):
                name = f"{split}-{shard:05}-of-{count:05}.tfrecord"
                draft = str(folder / f"{SCRATCH_PREFIX}{name}")
                drafts[str(folder / name)] = draft
                cleanup.callback(_remove, draft)
                with tf.io.TFRecordWriter(draft) as writer:
                    for index, encoded in itertools.islice(items, math.ceil(len(dataset) / count)):
                        example = _make_example(dataset.images[index], encoded, names, ids)
                        writer.write(example.SerializeToString(deterministic=True))
            next(items, None)  # ends the progress bar
        for path, draft in drafts.items():
            tf.io.gfile.rename(draft, path)
    return list(drafts)


def require_no_records(folder: AnyPath) -> None:
    if folder.exists() and shards_in(folder):
        raise UserError(f"{folder} already holds TFRecords. Choose another folder.")


def _count_missing_shards(shards: Sequence[str]) -> int:
    """Counts by names such as train-00003-of-00008."""
    totals = {
        _SHARD_NUMBER.sub("", shard): int(match[1])
        for shard in shards
        if (match := _SHARD_NUMBER.search(posixpath.basename(shard)))
    }
    return max(0, sum(totals.values()) - len(shards))


def _origin(shards: Sequence[str]) -> str:
    return shards[0] + (f" and {len(shards) - 1} more shards" if len(shards) > 1 else "")


def _read(shards: Sequence[str], must_be_complete: bool) -> DetectionSet:
    """Goes through the records once for their labels; the images are streamed again later."""
    origin = _origin(shards)
    if must_be_complete and (count := _count_missing_shards(shards)):
        raise UserError(
            f"{count} shards are missing beside {origin}. Copy or write them again, or give a "
            "pattern to read only these."
        )
    compression = "GZIP" if shards[0].lower().endswith(".gz") else ""
    images: list[RawImage] = []
    infos, starts = [], []
    classes: dict[int, str] = {}
    for shard in track(shards, "Reading records", len(shards)):
        starts.append(len(images))
        for number, example in enumerate(_read_examples(shard, compression), start=1):
            place = f"record {number} of {PurePath(shard).name}"
            image, info = _read_example(example, place, classes)
            images.append(image)
            infos.append(info)
    source = RecordSource(shards, compression, np.array(starts), np.arange(len(images)))
    return build_dataset(origin, dict(sorted(classes.items())), images, infos, source)


def _read_examples(shard: str, compression: str) -> Iterator[tf.train.Example]:
    with gfile(shard):
        try:
            for records in tf.data.TFRecordDataset(shard, compression).batch(64):
                yield from map(tf.train.Example.FromString, records.numpy())
        except (tf.errors.DataLossError, DecodeError) as error:
            raise UserError(f"{shard} is damaged, or is not a TFRecord of examples.") from error


def _read_example(
    example: tf.train.Example, place: str, classes: dict[int, str]
) -> tuple[RawImage, ImageInfo | str]:
    """The labels, and the image's info or why it cannot be read. Adds new classes to `classes`."""

    def values(key: str, *kinds: str) -> list:
        feature = example.features.feature[f"image/{key}"]
        kind = feature.WhichOneof("kind")
        found = list(getattr(feature, kind).value) if kind else []
        if found and kind not in (kinds or ("int64_list", "float_list")):
            raise UserError(f"In {place}, image/{key} must not be of the type {kind}.")
        return found

    def texts(key: str) -> list[str]:
        return [value.decode(errors="replace") for value in values(key, "bytes_list")]

    file_name = "".join(texts("filename"))
    name = f"{file_name} in {place}" if file_name else place
    encoded = b"".join(values("encoded", "bytes_list"))
    if not encoded:
        raise UserError(
            f"{name} holds no image. Write the records again with image/encoded, or give the "
            "labels in another format."
        )

    ids = values("object/class/label", "int64_list")
    corners = [values(f"object/bbox/{key}") for key in _CORNERS]
    names = [clean_name(text) for text in texts("object/class/text") or map(str, ids)]
    crowd = values("object/is_crowd") or [0] * len(ids)
    areas = values("object/area") or [0.0] * len(ids)
    if any(len(column) != len(ids) for column in [*corners, names, crowd, areas]):
        raise UserError(
            f"{name} has {len(corners[0])} boxes and {len(ids)} class labels. Each list under "
            "image/object needs one entry for each box."
        )
    if ids and np.max(corners) > LARGEST_FRACTION:
        raise UserError(f"The boxes of {name} are in pixels, but records hold fractions of 1.")
    for class_id, class_name in zip(ids, names, strict=True):
        if classes.setdefault(class_id, class_name) != class_name:
            raise UserError(
                f"Class {class_id} is '{class_name}' in {name}, and '{classes[class_id]}' earlier."
            )
    labels = [
        # Some writers store the area as a fraction of the image.
        Label((top, left, bottom, right), class_id, bool(is_crowd), area if area > 1 else 0.0)
        for top, left, bottom, right, class_id, is_crowd, area in zip(
            *corners, ids, crowd, areas, strict=True
        )
    ]
    image = RawImage(name, (sum(values("height")), sum(values("width"))), labels, in_fractions=True)
    try:
        return image, read_image_info(file_name, io.BytesIO(encoded))
    except UserError as error:
        return image, str(error)


def _make_example(
    image: LabelledImage, encoded: bytes, names: list[str], ids: Mapping[str, int]
) -> tf.train.Example:
    classes = [names[index] for index in image.classes]
    fractions = image.boxes / np.tile(image.size, 2)
    columns: dict[str, dict[str, Sequence[object]]] = {
        "bytes_list": {
            "encoded": [encoded],
            "filename": [image.file_name.encode(errors="replace")],
            "object/class/text": [name.encode() for name in classes],
        },
        "int64_list": {
            "height": image.size[:1],
            "width": image.size[1:],
            "object/class/label": [ids[name] for name in classes],
            "object/is_crowd": image.crowd.astype(int).tolist(),
        },
        "float_list": {
            "object/area": image.areas.tolist(),
            **{f"object/bbox/{key}": fractions[:, i].tolist() for i, key in enumerate(_CORNERS)},
        },
    }
    example = tf.train.Example()
    for kind, features in columns.items():
        for key, values in features.items():
            getattr(example.features.feature[f"image/{key}"], kind).value.extend(values)
    return example


def _remove(draft: str) -> None:
    if tf.io.gfile.exists(draft):
        tf.io.gfile.remove(draft)

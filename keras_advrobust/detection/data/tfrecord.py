"""Reads TFRecords with the keys of the TensorFlow Object Detection API and the Model Garden."""

import functools
import io
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from keras_advrobust.bucket_path import gfile
from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.labels import build_set
from keras_advrobust.detection.data.raw_labels import (
    LARGEST_FRACTION,
    Content,
    Label,
    RawImage,
    look_at,
    tidy_name,
)
from keras_advrobust.detection.data.record_files import missing_shards
from keras_advrobust.detection.data.sources import RecordSource
from keras_advrobust.detection.data.split_labels import SplitLabels, Splits
from keras_advrobust.errors import UserError
from keras_advrobust.reading.split_names import label_files_by_split
from keras_advrobust.terminal import track

CORNERS = ("ymin", "xmin", "ymax", "xmax")


def record_splits(shards: Sequence[str], is_whole_folder: bool = False) -> Splits:
    """Shards that the user did not pick one by one must be complete."""
    return {
        split: SplitLabels(
            "TFRecords",
            _origin(group),
            functools.partial(_read, group, is_whole_folder),
            group.copy,
        )
        for split, group in label_files_by_split(shards).items()
    }


def _origin(shards: Sequence[str]) -> str:
    return shards[0] + (f" and {len(shards) - 1} more shards" if len(shards) > 1 else "")


def _read(shards: Sequence[str], must_be_complete: bool) -> DetectionSet:
    """Goes through the records once for their labels; the images are streamed again later."""
    origin = _origin(shards)
    if must_be_complete and (count := missing_shards(shards)):
        raise UserError(
            f"{count} shards are missing beside {origin}. Copy or write them again, or give a "
            "pattern to read only these."
        )
    compression = "GZIP" if shards[0].lower().endswith(".gz") else ""
    images: list[RawImage] = []
    contents, starts = [], []
    classes: dict[int, str] = {}
    for shard in track(shards, "Reading records", len(shards)):
        starts.append(len(images))
        for number, example in enumerate(_examples(shard, compression), start=1):
            place = f"record {number} of {PurePath(shard).name}"
            image, content = _read_example(example, place, classes)
            images.append(image)
            contents.append(content)
    source = RecordSource(shards, compression, np.array(starts), np.arange(len(images)))
    return build_set(origin, dict(sorted(classes.items())), images, contents, source)


def _examples(shard: str, compression: str) -> Iterator[tf.train.Example]:
    with gfile(shard):
        try:
            for records in tf.data.TFRecordDataset(shard, compression).batch(64):
                yield from map(tf.train.Example.FromString, records.numpy())
        except (tf.errors.DataLossError, DecodeError) as error:
            raise UserError(f"{shard} is damaged, or is not a TFRecord of examples.") from error


def _read_example(
    example: tf.train.Example, place: str, classes: dict[int, str]
) -> tuple[RawImage, Content | str]:
    """The labels, and what the image holds or why it cannot be read. Adds to `classes`."""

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
    corners = [values(f"object/bbox/{key}") for key in CORNERS]
    names = [tidy_name(text) for text in texts("object/class/text") or map(str, ids)]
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
        return image, look_at(file_name, io.BytesIO(encoded))
    except UserError as error:
        return image, str(error)

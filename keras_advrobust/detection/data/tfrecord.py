"""Reads TFRecords with the keys of the TensorFlow Object Detection API and the Model Garden."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.labels import (
    Label,
    RawImage,
    build_set,
    tidy_name,
    upright_size,
)
from keras_advrobust.detection.data.sources import RecordSource
from keras_advrobust.errors import UserError
from keras_advrobust.input_keys import key_of
from keras_advrobust.terminal import track


def read_tfrecords(shards: Sequence[Path]) -> DetectionSet:
    """Goes through the records once for their labels; the images are streamed again later."""
    origin = str(shards[0]) + (f" and {len(shards) - 1} more shards" if len(shards) > 1 else "")
    compression = "GZIP" if shards[0].suffix == ".gz" else ""
    images: list[RawImage] = []
    classes: dict[int, str] = {}
    starts = []
    for shard in track(shards, "Reading records", len(shards)):
        starts.append(len(images))
        for number, example in enumerate(_examples(shard, compression), start=1):
            images.append(_read_example(example, f"record {number} of {shard.name}", classes))
    source = RecordSource(
        [str(shard) for shard in shards], compression, np.array(starts), np.arange(len(images))
    )
    return build_set(origin, dict(sorted(classes.items())), images, source)


def _examples(shard: Path, compression: str) -> Iterator[tf.train.Example]:
    try:
        for records in tf.data.TFRecordDataset(str(shard), compression).batch(64):
            yield from map(tf.train.Example.FromString, records.numpy())
    except (tf.errors.DataLossError, DecodeError) as error:
        raise UserError(f"{shard} is damaged, or is not a TFRecord of examples.") from error


def _read_example(example: tf.train.Example, place: str, classes: dict[int, str]) -> RawImage:
    def values(key: str) -> list:
        feature = example.features.feature[f"image/{key}"]
        kind = feature.WhichOneof("kind")
        return list(getattr(feature, kind).value) if kind else []

    def texts(key: str) -> list[str]:
        return [value.decode(errors="replace") for value in values(key)]

    file_name = "".join(texts("filename"))
    name = f"{file_name} in {place}" if file_name else place
    encoded = b"".join(values("encoded"))
    if not encoded:
        raise UserError(f"{name} holds no image. Write the records again, with image/encoded.")
    height, width = upright_size(io.BytesIO(encoded), name)

    ids = values("object/class/label")
    corners = [values(f"object/bbox/{key}") for key in ("ymin", "xmin", "ymax", "xmax")]
    names = [tidy_name(text) for text in texts("object/class/text") or map(str, ids)]
    crowd = values("object/is_crowd") or [0] * len(ids)
    areas = values("object/area") or [0.0] * len(ids)
    if any(len(column) != len(ids) for column in [*corners, names, crowd, areas]):
        raise UserError(
            f"{name} has {len(corners[0])} boxes and {len(ids)} class labels. Each list under "
            "image/object needs one entry for each box."
        )
    if ids and np.max(corners) > 2:
        raise UserError(f"The boxes of {name} are in pixels, but records hold fractions of 1.")
    for class_id, class_name in zip(ids, names, strict=True):
        if classes.setdefault(class_id, class_name) != class_name:
            raise UserError(
                f"Class {class_id} is '{class_name}' in {name}, and '{classes[class_id]}' earlier."
            )
    labels = [
        # Some writers store the area as a fraction of the image.
        Label(
            (top * height, left * width, bottom * height, right * width),
            class_id,
            bool(is_crowd),
            area if area > 1 else 0.0,
        )
        for top, left, bottom, right, class_id, is_crowd, area in zip(
            *corners, ids, crowd, areas, strict=True
        )
    ]
    return RawImage(name, (height, width), labels, key_of(file_name, io.BytesIO(encoded)))

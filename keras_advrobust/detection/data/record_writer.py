"""Writes data sets as sharded TFRecords, with the keys that `tfrecord` reads."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from keras_advrobust.bucket_path import gfile
from keras_advrobust.detection.data.dataset import DetectionSet, LabelledImage
from keras_advrobust.detection.data.record_files import shards_in
from keras_advrobust.detection.data.tfrecord import CORNERS
from keras_advrobust.errors import UserError
from keras_advrobust.files import SCRATCH_PREFIX, AnyPath
from keras_advrobust.terminal import track

_IMAGES_PER_SHARD = 512  # about 80 MB of COCO


def require_no_records(folder: AnyPath) -> None:
    if folder.exists() and shards_in(folder):
        raise UserError(f"{folder} already holds TFRecords. Choose another folder.")


def write_records(splits: Mapping[str, DetectionSet], folder: AnyPath) -> list[str]:
    """Writes files such as train-00000-of-00004.tfrecord, and returns their paths.

    They get their names only when all are written. The images keep their bytes and keys.
    """
    require_no_records(folder)
    ids = _class_ids(splits.values())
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
                        example = _example(dataset.images[index], encoded, names, ids)
                        writer.write(example.SerializeToString(deterministic=True))
            next(items, None)  # ends the progress bar
        for path, draft in drafts.items():
            tf.io.gfile.rename(draft, path)
    return list(drafts)


def _class_ids(datasets: Iterable[DetectionSet]) -> dict[str, int]:
    """One id for each name. Formats without ids number each split's classes by themselves."""
    ids: dict[str, int] = {}
    for dataset in datasets:
        for own, name in dataset.classes.items():
            if name not in ids:
                ids[name] = max(ids.values()) + 1 if own in ids.values() else own
    return ids


def _example(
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
            **{f"object/bbox/{key}": fractions[:, i].tolist() for i, key in enumerate(CORNERS)},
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

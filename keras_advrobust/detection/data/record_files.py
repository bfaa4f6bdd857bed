"""Lists TFRecord files through tf.io.gfile, so that they may lie in a bucket."""

import contextlib
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from keras_advrobust.bucket_path import gfile
from keras_advrobust.errors import UserError
from keras_advrobust.files import AnyPath
from keras_advrobust.reading.folders import list_folder

_OTHER_LABELS = (".json", ".xml", ".csv", ".txt", ".yaml", ".yml", ".data", ".zip", ".pbtxt")
_RECORD_NAME = re.compile(r"\.(tfrecords?|tfrec|record)(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"\d+-of-(\d+)")


def is_record_name(name: str) -> bool:
    return bool(_RECORD_NAME.search(name)) and not name.startswith(".")


def shards_in(folder: AnyPath) -> list[str]:
    if isinstance(folder, Path):
        names = list_folder(folder).files
    else:
        with gfile(folder) as files:
            names = sorted(files.listdir(str(folder)))
    return [str(folder / name) for name in names if is_record_name(name)]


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
            "Give a file or folder on this computer, or convert it with check_data --tfrecords."
        )
    return shards


def missing_shards(shards: Sequence[str]) -> int:
    """How many are absent, by names such as train-00003-of-00008."""
    totals = {
        _SHARD_NUMBER.sub("", shard): int(match[1])
        for shard in shards
        if (match := _SHARD_NUMBER.search(posixpath.basename(shard)))
    }
    return max(0, sum(totals.values()) - len(shards))

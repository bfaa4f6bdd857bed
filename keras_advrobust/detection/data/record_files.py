"""Lists TFRecord files through tf.io.gfile, so that they may lie in a bucket."""

import contextlib
import posixpath
import re
from collections.abc import Iterator, Sequence

import tensorflow as tf

from keras_advrobust.errors import UserError

_RECORD_NAME = re.compile(r"\.(tfrecords?|tfrec|record)(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"\d+-of-(\d+)")


def is_record_name(name: str) -> bool:
    return bool(_RECORD_NAME.search(name)) and not name.startswith(".")


def shards_in(folder: str) -> list[str]:
    with explaining_file_errors(folder):
        names = sorted(filter(is_record_name, tf.io.gfile.listdir(folder)))
    return [posixpath.join(folder, name) for name in names]


def find_shards(data: str) -> tuple[list[str], bool]:
    """The files of a pattern or of a bucket's folder, and whether it was a folder."""
    with explaining_file_errors(data):
        is_folder = tf.io.gfile.isdir(data)
        matches = [] if is_folder else _matches(data)
    if not is_folder and not matches:
        raise UserError(f"The data {data} does not exist.")
    others = (".json", ".xml", ".csv", ".txt", ".yaml", ".yml", ".data", ".zip", ".pbtxt")
    shards = (
        shards_in(data) if is_folder else [m for m in matches if not m.lower().endswith(others)]
    )
    if not shards:
        raise UserError(
            f"{data} holds no TFRecords, and only they can be read from a bucket or by a pattern. "
            "Give a file or folder on this computer, or convert it with check_data --tfrecords."
        )
    return shards, is_folder


def missing_shards(shards: Sequence[str]) -> int:
    """How many are absent, by names such as train-00003-of-00008."""
    totals = {
        _SHARD_NUMBER.sub("", shard): int(match[1])
        for shard in shards
        if (match := _SHARD_NUMBER.search(posixpath.basename(shard)))
    }
    return max(0, sum(totals.values()) - len(shards))


@contextlib.contextmanager
def explaining_file_errors(path: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise UserError(f"Cannot use {path}: {error.message.splitlines()[0]}") from error


def _matches(pattern: str) -> list[str]:
    try:
        return sorted(tf.io.gfile.glob(pattern))
    except tf.errors.NotFoundError:
        return []

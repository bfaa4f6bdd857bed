"""Where a data set's encoded images come from: loose files or TFRecords."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

_SHUFFLE_BLOCK = 2048  # encoded images
_OPEN_SHARDS = 16


class ImageSource(Protocol):
    def read(self, seed: tf.Tensor | None = None, skip: int | tf.Tensor = 0) -> tf.data.Dataset:
        """One pass of (index, encoded image), less its first `skip` items.

        The order is a function of the stateless `seed`, or the set's own without one.
        """

    def subset(self, indices: Sequence[int]) -> "ImageSource": ...


@dataclasses.dataclass(frozen=True)
class FileSource:
    paths: Sequence[str]

    def read(self, seed: tf.Tensor | None = None, skip: int | tf.Tensor = 0) -> tf.data.Dataset:
        paths = tf.constant(self._encoded_paths)
        return tf.data.Dataset.from_tensor_slices(_order(len(self.paths), seed)[skip:]).map(
            lambda index: (index, tf.io.read_file(paths[index])), tf.data.AUTOTUNE
        )

    def subset(self, indices: Sequence[int]) -> "FileSource":
        return FileSource([self.paths[index] for index in indices])

    @functools.cached_property
    def _encoded_paths(self) -> np.ndarray:
        """An array, which TensorFlow converts far faster than a list. A name need not be UTF-8."""
        return np.array([os.fsencode(path) for path in self.paths], object)


@dataclasses.dataclass(frozen=True)
class RecordSource:
    shards: Sequence[str]
    compression: str
    shard_starts: np.ndarray  # the number of records before each shard
    index_of_record: np.ndarray  # each record's image index, or -1 if it is not in the set

    def read(self, seed: tf.Tensor | None = None, skip: int | tf.Tensor = 0) -> tf.data.Dataset:
        def open_shard(shard: tf.Tensor) -> tf.data.Dataset:
            records = tf.data.TFRecordDataset(tf.gather(self.shards, shard), self.compression)
            return records.enumerate(tf.gather(self.shard_starts, shard))

        def parse(number: tf.Tensor, record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            feature = {"image/encoded": tf.io.FixedLenFeature([], tf.string)}
            encoded = tf.io.parse_single_example(record, feature)["image/encoded"]
            return tf.gather(self.index_of_record, number), encoded

        def shuffle(number: tf.Tensor, block: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
            order = _order(tf.size(block[0], tf.int64), tf.random.fold_in(seed, -1 - number))
            return tuple(tf.gather(column, order) for column in block)

        shards = tf.data.Dataset.from_tensor_slices(_order(len(self.shards), seed))
        images = shards.interleave(open_shard, 1 if seed is None else _OPEN_SHARDS).map(parse)
        images = images.filter(lambda index, _: index >= 0)
        if seed is not None:
            # Dataset.shuffle mixes in TensorFlow's global seed, and fails on a tensor if that is 0.
            blocks = images.batch(_SHUFFLE_BLOCK).enumerate().map(shuffle).prefetch(1)
            images = blocks.unbatch()
        return images.skip(tf.cast(skip, tf.int64))

    def subset(self, indices: Sequence[int]) -> "RecordSource":
        records = np.flatnonzero(self.index_of_record >= 0)[list(indices)]
        index_of_record = np.full_like(self.index_of_record, -1)
        index_of_record[records] = np.arange(len(records))
        return dataclasses.replace(self, index_of_record=index_of_record)


def _order(count: int | tf.Tensor, seed: tf.Tensor | None) -> tf.Tensor:
    order = tf.range(count, dtype=tf.int64)
    return order if seed is None else tf.random.experimental.stateless_shuffle(order, seed)

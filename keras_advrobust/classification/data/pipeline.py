"""Batches of (float32 images [batch, height, width, 3] in [0, 1], int32 labels [batch])."""

from collections.abc import Callable

import tensorflow as tf

from keras_advrobust.classification.data.slice_set import SliceSet
from keras_advrobust.distributed import worker_share

_NOT_STORED = -1


def training_batches(
    slices: SliceSet,
    batch_size: int,
    seed: int,
    first_step: int = 0,
    flip: bool = True,
    context: tf.distribute.InputContext | None = None,
) -> tf.data.Dataset:
    """Endless full batches. Order and flips depend only on the seed, the epoch and the sample."""
    first_epoch, already_seen = divmod(first_step * batch_size, len(slices))
    load = _loader(slices)

    def plan(epoch: tf.Tensor) -> tf.data.Dataset:
        key = tf.stack([tf.constant(seed, tf.int64), epoch])
        draws = tf.random.stateless_uniform([len(slices), 3], key, dtype=tf.float64, alg="philox")
        order = tf.argsort(draws[:, 0], stable=True)
        flips = (tf.gather(draws[:, 1:], order) < 0.5) & flip
        return tf.data.Dataset.from_tensor_slices((order, flips))

    def load_flipped(index: tf.Tensor, flips: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image, label = load(index)
        return tf.ensure_shape(tf.reverse(image, tf.where(flips)[:, 0]), image.shape), label

    samples = tf.data.Dataset.counter(first_epoch).flat_map(plan).skip(already_seen)
    samples, batch_size = worker_share(samples, batch_size, context)
    return (
        samples.map(load_flipped, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
        .batch(batch_size, drop_remainder=True)
        .prefetch(2)
    )


def evaluation_batches(slices: SliceSet, batch_size: int) -> tf.data.Dataset:
    """Each slice once, in the order of `slices.samples`. The last batch may be smaller."""
    return (
        tf.data.Dataset.range(len(slices))
        .map(_loader(slices), num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
        .batch(batch_size)
        .prefetch(2)
    )


def _loader(slices: SliceSet) -> Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
    keys = [_NOT_STORED if each.store_key is None else each.store_key for each in slices.samples]
    store_keys, labels = tf.constant(keys), tf.constant(slices.labels)
    paths = tf.constant([bytes(sample.path) for sample in slices.samples])

    def load(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        def decode() -> tf.Tensor:
            return slices.preprocessing.from_bytes(tf.io.read_file(paths[index]))

        def fetch() -> tf.Tensor:
            return tf.numpy_function(slices.store.read, [store_keys[index]], tf.float32)

        if max(keys) == _NOT_STORED:  # keeps Python out of the graph where it is not needed
            image = decode()
        else:
            image = tf.cond(store_keys[index] == _NOT_STORED, decode, fetch)
        return tf.ensure_shape(image, [*slices.preprocessing.size, 3]), labels[index]

    return load

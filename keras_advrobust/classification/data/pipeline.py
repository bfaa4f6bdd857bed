"""Batches of float32 images [batch, height, width, 3] in [0, 1], with their labels."""

from collections.abc import Callable

import tensorflow as tf

from keras_advrobust.classification.data.augmentation import Example, SampleAugmentation
from keras_advrobust.classification.data.samples import SliceSet
from keras_advrobust.distributed import worker_shard

_NOT_STORED = -1


def training_batches(
    slices: SliceSet,
    batch_size: int,
    seed: int,
    first_step: int = 0,
    flip: bool = True,
    context: tf.distribute.InputContext | None = None,
    augmentation: SampleAugmentation | None = None,
    augment_from_step: int = 0,
) -> tf.data.Dataset:
    """Endless full batches of images and {"labels": probabilities [batch, classes], "indices"}.

    The indices refer to `slices.samples`. Order and augmentation depend only on the seed and on a
    sample's position in the stream, so they are the same after resuming and on any number of
    workers. `augmentation` starts at `augment_from_step`.
    """
    first_position = first_step * batch_size
    first_epoch, already_seen = divmod(first_position, len(slices))
    first_augmented = augment_from_step * batch_size
    load = _make_loader(slices)

    def epoch_samples(epoch: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(epoch_order(len(slices), seed, epoch))

    def load_flipped(index: tf.Tensor, flips: tf.Tensor) -> Example:
        image, label = load(index)
        flipped = tf.reverse(image, tf.where(flips & flip)[:, 0])
        target = tf.one_hot(label, len(slices.class_names))
        return Example(tf.ensure_shape(flipped, image.shape), target)

    def augment(augmentation: SampleAugmentation, example: Example, position: tf.Tensor) -> Example:
        key = tf.stack([tf.constant(~seed, tf.int64), position])  # ~ avoids `epoch_order`'s keys
        for_partner, for_flips, for_augmentation = tf.unstack(tf.random.split(key, 3))

        def partner() -> Example:
            index = tf.random.stateless_uniform([], for_partner, 0, len(slices), tf.int32)
            return load_flipped(index, tf.random.stateless_uniform([2], for_flips) < 0.5)

        return tf.cond(
            position >= first_augmented,
            lambda: augmentation(example, partner, for_augmentation),
            lambda: example,
        )

    def prepare(position: tf.Tensor, index_and_flips: tuple[tf.Tensor, tf.Tensor]) -> tuple:
        example = load_flipped(*index_and_flips)
        if augmentation is not None:
            example = augment(augmentation, example, position)
        return example.image, {"labels": example.target, "indices": index_and_flips[0]}

    samples = tf.data.Dataset.counter(first_epoch).flat_map(epoch_samples).skip(already_seen)
    samples = tf.data.Dataset.zip(tf.data.Dataset.counter(first_position), samples)
    samples, batch_size = worker_shard(samples, batch_size, context)
    return (
        samples.map(prepare, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
        .batch(batch_size, drop_remainder=True)
        .prefetch(2)
    )


def epoch_order(count: int, seed: int, epoch: int | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """An epoch's shuffled indices [count], and which of each image's axes to flip [count, 2]."""
    key = tf.stack([tf.constant(seed, tf.int64), epoch])
    uniforms = tf.random.stateless_uniform([count, 3], key, dtype=tf.float64, alg="philox")
    order = tf.argsort(uniforms[:, 0], stable=True)
    return order, tf.gather(uniforms[:, 1:], order) < 0.5


def evaluation_batches(slices: SliceSet, batch_size: int) -> tf.data.Dataset:
    """Each slice once, in order, with int32 labels [batch]. The last batch may be smaller."""
    return (
        tf.data.Dataset.range(len(slices))
        .map(_make_loader(slices), num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
        .batch(batch_size)
        .prefetch(2)
    )


def _make_loader(slices: SliceSet) -> Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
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

"""Random values that depend only on the sample and the step, however a batch is split.

`seeds` are int32 [B, 2]: a seed of TensorFlow's stateless generator for each sample. XLA makes
different values from the same seeds.
"""

import contextlib
import contextvars
from collections.abc import Callable, Sequence

import tensorflow as tf

from keras_advrobust.utils.runtime import scoped_value

_active: contextvars.ContextVar[tf.Tensor | None] = contextvars.ContextVar("seeds", default=None)


def sample_seeds(seed: int, step: int | tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Seeds for the samples at `indices` [B] of a step's global batch."""
    key = tf.random.fold_in(tf.stack([seed, step]), 0)
    return key + tf.stack([tf.zeros_like(indices), indices], 1)


def fold_in(seeds: tf.Tensor, number: int) -> tf.Tensor:
    """Derives new seeds for the same samples. Each `number` gives independent random values."""
    return seeds + tf.constant([number, 0])


def uniform(seeds: tf.Tensor, shape: Sequence[int] | tf.Tensor) -> tf.Tensor:
    """Float32 [B, *shape] in [0, 1)."""
    return _per_sample(tf.random.stateless_uniform, seeds, shape)


def normal(seeds: tf.Tensor, shape: Sequence[int] | tf.Tensor) -> tf.Tensor:
    """Float32 [B, *shape] with mean 0 and standard deviation 1."""
    return _per_sample(tf.random.stateless_normal, seeds, shape)


def seeded_layers(seeds: tf.Tensor) -> contextlib.AbstractContextManager[tf.Tensor]:
    """Gives `layer_uniform` its seeds, for one forward pass."""
    return scoped_value(_active, seeds)


def layer_uniform(batch_size: int | tf.Tensor, count: int) -> tf.Tensor:
    """Uniform [B, count], for a network to call once a pass. Unseeded outside `seeded_layers`."""
    seeds = _active.get()
    return tf.random.uniform([batch_size, count]) if seeds is None else uniform(seeds, [count])


def _per_sample(sampler: Callable, seeds: tf.Tensor, shape: Sequence[int] | tf.Tensor) -> tf.Tensor:
    return tf.map_fn(lambda seed: sampler(shape, seed), seeds, fn_output_signature=tf.float32)

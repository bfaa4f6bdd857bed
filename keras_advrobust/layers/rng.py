"""Random draws that depend on the sample alone, however a batch is split.

`seeds` are int32 [B, 2]: a seed of TensorFlow's stateless generator for each sample. XLA makes
other numbers from the same seeds.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

_active: contextvars.ContextVar[tf.Tensor | None] = contextvars.ContextVar("seeds", default=None)


def sample_seeds(seed: int, step: int | tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Seeds for the samples at `indices` [B] of a step's global batch."""
    key = tf.random.fold_in(tf.stack([seed, step]), 0)
    return key + tf.stack([tf.zeros_like(indices), indices], 1)


def fold_in(seeds: tf.Tensor, number: int) -> tf.Tensor:
    """Other seeds for the same samples, for a draw that must not repeat the one from `seeds`."""
    return seeds + tf.constant([number, 0])


def uniform(seeds: tf.Tensor, shape: Sequence[int] | tf.Tensor) -> tf.Tensor:
    """Float32 [B, *shape] in [0, 1)."""
    return _for_each(tf.random.stateless_uniform, seeds, shape)


def normal(seeds: tf.Tensor, shape: Sequence[int] | tf.Tensor) -> tf.Tensor:
    """Float32 [B, *shape] with mean 0 and deviation 1."""
    return _for_each(tf.random.stateless_normal, seeds, shape)


@contextlib.contextmanager
def seeded_layers(seeds: tf.Tensor) -> Iterator[None]:
    """Gives `layer_uniform` its seeds, for one forward pass."""
    token = _active.set(seeds)
    try:
        yield
    finally:
        _active.reset(token)


def layer_uniform(batch_size: int | tf.Tensor, count: int) -> tf.Tensor:
    """[B, count] for a network to draw once in a pass. Unseeded outside `seeded_layers`."""
    seeds = _active.get()
    return tf.random.uniform([batch_size, count]) if seeds is None else uniform(seeds, [count])


def _for_each(draw: Callable, seeds: tf.Tensor, shape: Sequence[int] | tf.Tensor) -> tf.Tensor:
    return tf.map_fn(lambda seed: draw(shape, seed), seeds, fn_output_signature=tf.float32)

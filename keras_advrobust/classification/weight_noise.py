"""Moves weights along a gradient for a while, and puts them back bit for bit."""

import contextlib
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf


@contextlib.contextmanager
def restored(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """Undoes whatever is assigned to `variables` inside. Subtracting a change would round."""
    originals = [tf.identity(variable.value) for variable in variables]
    try:
        yield
    finally:
        for variable, original in zip(variables, originals, strict=True):
            variable.assign(original)


@contextlib.contextmanager
def weight_noise(
    kernels: Sequence[keras.Variable], directions: Sequence[tf.Tensor], gamma: float
) -> Iterator[None]:
    """Moves each kernel along its direction by `gamma` times its own norm, until the exit.

    A direction of all zeros, or one that overflowed, leaves its kernel where it is.
    """
    with restored(kernels):
        for kernel, direction in zip(kernels, directions, strict=True):
            kernel.assign(kernel.value + gamma * tf.norm(kernel.value) * _unit(direction))
        yield


def _unit(direction: tf.Tensor) -> tf.Tensor:
    # The squares of a confident network's gradient underflow unless it is scaled up first.
    direction = tf.math.divide_no_nan(direction, tf.reduce_max(tf.abs(direction)))
    length = tf.norm(direction)
    return tf.where(length > 0, direction / length, 0.0)

"""Counts the pixels that an attack cannot move, because their gradient is 0, infinite or NaN."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import tensorflow as tf

_counts: contextvars.ContextVar[list[tf.Tensor] | None] = contextvars.ContextVar(
    "lost_gradients", default=None
)
_LIFTED_SIZE = 64.0  # float16 then has room for gradients 1,000 times larger and 1e9 times smaller


@contextlib.contextmanager
def watching_gradients() -> Iterator[list[tf.Tensor]]:
    """Yields a list that gets the `count_lost` of every attack traced inside."""
    counts = [tf.zeros(2)]
    token = _counts.set(counts)
    try:
        yield counts
    finally:
        _counts.reset(token)


def count_lost(losses: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """[lost, all] gradient values of the images whose loss [B] is not 0. Free unless watched."""
    if _counts.get() is None:
        return tf.zeros(2)
    lost = tf.cast((gradient == 0) | ~tf.math.is_finite(gradient), tf.float32)
    counted = tf.cast(losses != 0, tf.float32)
    return tf.stack(
        [tf.reduce_sum(counted * tf.reduce_mean(lost, [1, 2, 3])), tf.reduce_sum(counted)]
    )


def report_lost(count: tf.Tensor) -> None:
    if (counts := _counts.get()) is not None:
        counts.append(count)


@tf.custom_gradient
def with_lifted_gradient(logits: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Returns `logits` [B, classes], and brings each row's gradient to a size that float16 holds.

    That keeps every sign, however confident the network is.
    """

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        largest = tf.reduce_max(tf.abs(upstream), -1, keepdims=True)
        return tf.math.divide_no_nan(upstream, largest) * _LIFTED_SIZE

    return tf.identity(logits), backward

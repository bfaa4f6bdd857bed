"""Adds up a function over the parts of a batch, with one part in memory at a time."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.layers.ordering import after


def sum_over_parts(
    function: Callable[[Any], Any], batch: Any, largest: int | None, unrolled: bool = False
) -> Any:
    """Splits a nest of [B, ...] into equal parts of at most `largest`, and sums the results.

    `unrolled` traces each part apart, which a function that talks to other replicas needs.
    """
    count = _count_parts(tf.nest.flatten(batch)[0].shape[0], largest)
    if count == 1:
        return function(batch)
    parts = tf.nest.map_structure(lambda x: tf.reshape(x, [count, -1, *x.shape[1:]]), batch)

    def part(index: int | tf.Tensor) -> Any:
        return tf.nest.map_structure(lambda x: x[index], parts)

    if unrolled or tf.executing_eagerly():
        total = function(part(0))
        for index in range(1, count):
            total = tf.nest.map_structure(tf.add, total, function(after(total, part(index))))
        return total

    # Tracing it first tells the shapes of the sums.
    traced = tf.function(function, autograph=False).get_concrete_function(part(0))
    zeros = tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), traced.structured_outputs)

    def add_part(index: tf.Tensor, total: Any) -> tuple[tf.Tensor, Any]:
        return index + 1, tf.nest.map_structure(tf.add, total, traced(part(index)))

    return tf.while_loop(lambda i, _: i < count, add_part, (0, zeros), parallel_iterations=1)[1]


def _count_parts(batch_size: int | None, largest: int | None) -> int:
    if largest is None:
        return 1
    if batch_size is None:
        raise UserError("Micro-batches need a fixed batch size: use drop_remainder=True.")
    return batch_size // max(size for size in range(1, largest + 1) if batch_size % size == 0)

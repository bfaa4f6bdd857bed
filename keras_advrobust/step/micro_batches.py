"""Adds up a function over the parts of a batch, with one part in memory at a time."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.layers.ordering import after


def sum_over_parts(
    function: Callable[[Any], Any], batch: Any, largest: int | None, unrolled: bool = False
) -> Any:
    """Splits a nest of [B, ...] into `part_sizes`, and sums the results.

    `unrolled` traces each part apart, which a function that talks to other replicas needs.
    """
    if largest is None:
        return function(batch)
    batch_size = tf.nest.flatten(batch)[0].shape[0]
    if batch_size is None:
        raise UserError("Micro-batches need a fixed batch size: use drop_remainder=True.")
    sizes = part_sizes(batch_size, largest)
    count = sizes.count(sizes[0])
    if count == len(sizes):
        return _sum_over_equal_parts(function, batch, count, unrolled)
    larger = tf.nest.map_structure(lambda x: x[: count * sizes[0]], batch)
    smaller = tf.nest.map_structure(lambda x: x[count * sizes[0] :], batch)
    total = _sum_over_equal_parts(function, larger, count, unrolled)
    rest = _sum_over_equal_parts(function, after(total, smaller), len(sizes) - count, unrolled)
    return tf.nest.map_structure(tf.add, total, rest)


def part_sizes(batch_size: int, largest: int | None) -> list[int]:
    """Sizes of at most `largest` that differ by at most 1, the larger ones first.

    A second size costs a second trace, so equal parts win if they are over half of `largest`.
    """
    if largest is None or batch_size <= largest:
        return [batch_size]
    equal = max(size for size in range(1, largest + 1) if batch_size % size == 0)
    count = batch_size // equal if 2 * equal > largest else math.ceil(batch_size / largest)
    size, extra = divmod(batch_size, count)
    return [size + 1] * extra + [size] * (count - extra)


def _sum_over_equal_parts(
    function: Callable[[Any], Any], batch: Any, count: int, unrolled: bool
) -> Any:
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

"""Evaluates a function of a batch on all replicas."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def spread(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `function` share its batch among the replicas of the strategy in scope at each call.

    Its arguments are nests of tensors [B, ...] or scalars, and it returns a nest of [B, ...] whose
    rows do not depend on each other. Every worker must make the same calls, and gets all the rows.
    """

    @functools.cache
    def compiled_for(strategy: tf.distribute.Strategy) -> Callable[..., Any]:
        run = functools.partial(_run, strategy, function)
        return tf.function(run, autograph=False, reduce_retracing=True)

    def call(*arguments: Any) -> Any:
        strategy = tf.distribute.get_strategy()
        if strategy.num_replicas_in_sync == 1 or not tf.distribute.in_cross_replica_context():
            return function(*arguments)
        return compiled_for(strategy)(tf.nest.map_structure(tf.convert_to_tensor, arguments))

    return call


def _run(strategy: tf.distribute.Strategy, function: Callable[..., Any], arguments: Any) -> Any:
    size = next(tf.shape(x)[0] for x in tf.nest.flatten(arguments) if x.shape.rank)
    share = -(-size // strategy.num_replicas_in_sync)

    def part_for(context: tf.distribute.experimental.ValueContext) -> Any:
        # Shares must be equal, so the last sample fills the gap. Its copies are cut off below.
        rows = tf.minimum(context.replica_id_in_sync_group * share + tf.range(share), size - 1)
        return tf.nest.map_structure(lambda x: tf.gather(x, rows) if x.shape.rank else x, arguments)

    def gather(parts: Any) -> tf.Tensor:
        dtype = strategy.experimental_local_results(parts)[0].dtype
        if dtype.is_bool:  # no collective takes them
            parts = strategy.run(lambda part: tf.cast(part, tf.int32), (parts,))
        return tf.cast(strategy.gather(parts, 0)[:size], dtype)

    parts = strategy.experimental_distribute_values_from_function(part_for)
    return tf.nest.map_structure(gather, strategy.run(function, parts))

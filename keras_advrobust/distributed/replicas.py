"""Collective operations across replicas, and sharding of a batch over them.

Outside a replica function, everything here behaves as if there were a single replica.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from keras_advrobust.utils.runtime import scoped_value

Nest = TypeVar("Nest")

_XLA_GROUP_KEY = 2**20  # clear of the strategies' own group keys, which count up from 1
_instance_keys = itertools.count(1)
_xla_context: contextvars.ContextVar[Any] = contextvars.ContextVar("xla", default=None)
_all_reduce_override: contextvars.ContextVar[Any] = contextvars.ContextVar("sum", default=None)


class XlaReplicaContext(NamedTuple):
    """The per-replica inputs that an all-reduce needs when all replicas share one XLA trace."""

    replica_id: tf.Tensor
    # A resource on the replica's device. TensorFlow runs stateful calls that have none one after
    # another, so the first replica would wait forever for the second.
    ordering_token: tf.Tensor


def replica_id() -> tf.Tensor:
    xla = _xla_context.get()
    return xla.replica_id if xla else tf.distribute.get_replica_context().replica_id_in_sync_group


def replica_count() -> int:
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def first_sample(local_size: int | tf.Tensor) -> int | tf.Tensor:
    """The index in the global batch of this replica's first sample."""
    return 0 if replica_count() == 1 else replica_id() * local_size


def all_reduce_sum(tensors: Nest) -> Nest:
    """Sums a nest of float32 tensors over the replicas, in one all-reduce.

    It is not allowed in `tf.cond`, a loop or a nested function, except in `xla_replica_scope`.
    """
    if replica_count() == 1:
        return tensors
    parts = [tf.convert_to_tensor(tensor) for tensor in tf.nest.flatten(tensors)]
    joined = tf.concat([tf.reshape(part, [-1]) for part in parts], 0)
    summed = (_all_reduce_override.get() or _all_reduce)(joined)
    pieces = tf.split(summed, [tf.size(part) for part in parts])
    shaped = [tf.reshape(x, tf.shape(part)) for x, part in zip(pieces, parts, strict=True)]
    return tf.nest.pack_sequence_as(tensors, shaped)


def global_size(images: tf.Tensor) -> tf.Tensor:
    """The number of images on all replicas, as float32."""
    return all_reduce_sum(tf.cast(tf.shape(images)[0], tf.float32))


def all_gather(tensor: tf.Tensor) -> tf.Tensor:
    """Stacks every replica's value as [replicas, ...]. Unlike TensorFlow's, it has a gradient."""
    rows = tf.one_hot(first_sample(1), replica_count(), dtype=tensor.dtype)
    return all_reduce_sum(tf.reshape(rows, [-1] + [1] * tensor.shape.rank) * tensor)


def run_distributed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `function` shard its batch over the replicas of the strategy in scope at each call.

    Its arguments are nests of tensors [B, ...] or scalars, and it returns a nest of [B, ...] whose
    rows do not depend on each other. Every worker must make the same calls, and gets all the rows.
    """

    @functools.cache
    def compiled_for(strategy: tf.distribute.Strategy) -> Callable[..., Any]:
        run = functools.partial(_shard_and_run, strategy, function)
        return tf.function(run, autograph=False, reduce_retracing=True)

    def call(*arguments: Any) -> Any:
        strategy = tf.distribute.get_strategy()
        if strategy.num_replicas_in_sync == 1 or not tf.distribute.in_cross_replica_context():
            return function(*arguments)
        return compiled_for(strategy)(tf.nest.map_structure(tf.convert_to_tensor, arguments))

    return call


def xla_replica_scope(xla: XlaReplicaContext | None) -> contextlib.AbstractContextManager[Any]:
    """Allows all-reduces inside a function that XLA compiles once for several GPUs."""
    return scoped_value(_xla_context, xla)


@contextlib.contextmanager
def record_all_reduces() -> Iterator[list[tf.Tensor]]:
    """Yields a list that collects the result of each all-reduce, for `replay_all_reduces`."""
    results: list[tf.Tensor] = []
    all_reduce = _all_reduce_override.get() or _all_reduce

    def record(tensor: tf.Tensor) -> tf.Tensor:
        results.append(all_reduce(tensor))
        return results[-1]

    with scoped_value(_all_reduce_override, record):
        yield results


def replay_all_reduces(results: list[tf.Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Reuses recorded results in a repeated forward pass, so only its gradients are all-reduced."""
    remaining = iter(results)

    @tf.custom_gradient
    def recorded_sum(_: tf.Tensor, result: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        return tf.identity(result), lambda upstream: (_all_reduce(upstream), None)

    return scoped_value(_all_reduce_override, lambda tensor: recorded_sum(tensor, next(remaining)))


def _all_reduce(tensor: tf.Tensor) -> tf.Tensor:
    xla, count = _xla_context.get(), replica_count()
    if xla is None:
        return tf.distribute.get_replica_context().all_reduce("SUM", tensor)

    # This is the operation that `all_reduce` emits under XLA. But `all_reduce` is tied to the
    # replica that traced it, and runs Python at every step for an instance key that XLA ignores.
    @tf.custom_gradient
    def summed(x: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        result = tf.raw_ops.CollectiveReduceV2(
            input=x,
            group_size=count,
            group_key=_XLA_GROUP_KEY,
            instance_key=next(_instance_keys),
            ordering_token=[xla.ordering_token],
            merge_op="Add",
            final_op="Id",
        )
        return result, summed

    return summed(tensor)


def _shard_and_run(
    strategy: tf.distribute.Strategy, function: Callable[..., Any], arguments: Any
) -> Any:
    size = next(tf.shape(x)[0] for x in tf.nest.flatten(arguments) if x.shape.rank)
    shard_size = -(-size // strategy.num_replicas_in_sync)

    def shard_for(context: tf.distribute.experimental.ValueContext) -> Any:
        # Shards must be equal, so copies of the last sample pad them. `gather` drops those.
        first = context.replica_id_in_sync_group * shard_size
        rows = tf.minimum(first + tf.range(shard_size), size - 1)
        return tf.nest.map_structure(lambda x: tf.gather(x, rows) if x.shape.rank else x, arguments)

    def gather(parts: Any) -> tf.Tensor:
        dtype = strategy.experimental_local_results(parts)[0].dtype
        if dtype.is_bool:  # collective operations do not support bool
            parts = strategy.run(lambda part: tf.cast(part, tf.int32), (parts,))
        return tf.cast(strategy.gather(parts, 0)[:size], dtype)

    parts = strategy.experimental_distribute_values_from_function(shard_for)
    return tf.nest.map_structure(gather, strategy.run(function, parts))

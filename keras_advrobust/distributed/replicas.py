"""Inside a replica function: this replica's place in the global batch, and sums over it.

Outside one, there is a single replica.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

Nest = TypeVar("Nest")

_XLA_GROUP_KEY = 2**20  # strategies count theirs up from 1
_instance_keys = itertools.count(1)


class Link(NamedTuple):
    """What differs between replicas in an exchange, for a trace that all of them share."""

    replica_id: tf.Tensor
    # A resource on the replica's device. TensorFlow runs stateful calls that have none one after
    # another, so the first replica would wait forever for the second.
    ordering_token: tf.Tensor


_link: contextvars.ContextVar[Link | None] = contextvars.ContextVar("link", default=None)


@contextlib.contextmanager
def linked(link: Link | None) -> Iterator[None]:
    """Lets a function that XLA compiles for several GPUs make exchanges."""
    token = _link.set(link)
    try:
        yield
    finally:
        _link.reset(token)


_Exchange = Callable[[tf.Tensor], tf.Tensor]
_exchange: contextvars.ContextVar[_Exchange | None] = contextvars.ContextVar("sum", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[tf.Tensor]]:
    """Yields a list that gets the result of each exchange, for `replaying`."""
    results: list[tf.Tensor] = []
    exchange = _exchange.get() or _all_reduce

    def record(tensor: tf.Tensor) -> tf.Tensor:
        results.append(exchange(tensor))
        return results[-1]

    with _exchanging(record):
        yield results


def replaying(results: list[tf.Tensor]) -> contextlib.AbstractContextManager[None]:
    """For a second run on the same values, in which only the gradients need an exchange."""
    remaining = iter(results)

    @tf.custom_gradient
    def known_sum(_: tf.Tensor, result: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        return tf.identity(result), lambda upstream: (_all_reduce(upstream), None)

    return _exchanging(lambda tensor: known_sum(tensor, next(remaining)))


@contextlib.contextmanager
def _exchanging(exchange: _Exchange) -> Iterator[None]:
    token = _exchange.set(exchange)
    try:
        yield
    finally:
        _exchange.reset(token)


def replica_id() -> tf.Tensor:
    link = _link.get()
    return link.replica_id if link else tf.distribute.get_replica_context().replica_id_in_sync_group


def replica_count() -> int:
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def first_sample(local_size: int | tf.Tensor) -> int | tf.Tensor:
    """The index in the global batch of this replica's first sample."""
    return 0 if replica_count() == 1 else replica_id() * local_size


def all_reduce_sum(tensors: Nest) -> Nest:
    """Sums a nest of float32 tensors over the replicas, in one exchange.

    Not allowed in `tf.cond`, a loop or a nested function, unless that function is `linked`.
    """
    if replica_count() == 1:
        return tensors
    parts = [tf.convert_to_tensor(tensor) for tensor in tf.nest.flatten(tensors)]
    joined = tf.concat([tf.reshape(part, [-1]) for part in parts], 0)
    summed = (_exchange.get() or _all_reduce)(joined)
    pieces = tf.split(summed, [tf.size(part) for part in parts])
    shaped = [tf.reshape(x, tf.shape(part)) for x, part in zip(pieces, parts, strict=True)]
    return tf.nest.pack_sequence_as(tensors, shaped)


def global_size(images: tf.Tensor) -> tf.Tensor:
    """The number of images on all replicas, as float32."""
    return all_reduce_sum(tf.cast(tf.shape(images)[0], tf.float32))


def stacked(tensor: tf.Tensor) -> tf.Tensor:
    """Every replica's value, as [replicas, ...]. Unlike `all_gather`, it has a gradient."""
    rows = tf.one_hot(first_sample(1), replica_count(), dtype=tensor.dtype)
    return all_reduce_sum(tf.reshape(rows, [-1] + [1] * tensor.shape.rank) * tensor)


def _all_reduce(tensor: tf.Tensor) -> tf.Tensor:
    link, count = _link.get(), replica_count()
    if link is None:
        return tf.distribute.get_replica_context().all_reduce("SUM", tensor)

    # The operation that `all_reduce` makes under XLA. That one is tied to the replica that traced
    # it, and runs Python for its instance key at every step, which XLA then ignores.
    @tf.custom_gradient
    def summed(x: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        result = tf.raw_ops.CollectiveReduceV2(
            input=x,
            group_size=count,
            group_key=_XLA_GROUP_KEY,
            instance_key=next(_instance_keys),
            ordering_token=[link.ordering_token],
            merge_op="Add",
            final_op="Id",
        )
        return result, summed

    return summed(tensor)


def run_distributed(function: Callable[..., Any]) -> Callable[..., Any]:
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

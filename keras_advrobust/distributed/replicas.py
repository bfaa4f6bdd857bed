"""Inside a replica function: this replica's place in the global batch, and sums over it.

Outside one, there is a single replica.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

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


def total(tensors: Nest) -> Nest:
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
    return total(tf.cast(tf.shape(images)[0], tf.float32))


def stacked(tensor: tf.Tensor) -> tf.Tensor:
    """Every replica's value, as [replicas, ...]. Unlike `all_gather`, it has a gradient."""
    rows = tf.one_hot(first_sample(1), replica_count(), dtype=tensor.dtype)
    return total(tf.reshape(rows, [-1] + [1] * tensor.shape.rank) * tensor)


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

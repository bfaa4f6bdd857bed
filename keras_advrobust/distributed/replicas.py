"""Inside a replica function: this replica's place in the global batch, and sums over it.

Outside one, there is a single replica.
"""

from typing import TypeVar

import tensorflow as tf

Nest = TypeVar("Nest")


def replica_count() -> int:
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def first_sample(local_size: int | tf.Tensor) -> int | tf.Tensor:
    """The index in the global batch of this replica's first sample."""
    if replica_count() == 1:
        return 0
    return tf.distribute.get_replica_context().replica_id_in_sync_group * local_size


def total(tensors: Nest) -> Nest:
    """Sums a nest of float32 tensors over the replicas, in one exchange.

    Not allowed in `tf.cond`, a loop or a nested function.
    """
    if replica_count() == 1:
        return tensors
    parts = [tf.convert_to_tensor(tensor) for tensor in tf.nest.flatten(tensors)]
    joined = tf.concat([tf.reshape(part, [-1]) for part in parts], 0)
    summed = tf.distribute.get_replica_context().all_reduce("SUM", joined)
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

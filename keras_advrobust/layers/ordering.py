"""Orders the passes of a step, so that only one pass's activations are in memory at a time."""

from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

Nest = TypeVar("Nest")


def after(earlier: Any, tensors: Nest) -> Nest:
    """Returns `tensors`, but only once every tensor in the nest `earlier` has been computed."""
    awaited = [x for x in tf.nest.flatten(earlier) if x is not None]
    if awaited and tf.__internal__.get_enclosing_xla_context() is not None:
        # XLA ignores control dependencies. The barrier also keeps it from merging two passes.
        flat = tf.nest.flatten(tensors)
        return tf.nest.pack_sequence_as(
            tensors, xla.optimization_barrier(*flat, *awaited)[: len(flat)]
        )
    with tf.control_dependencies(awaited):
        return tf.nest.map_structure(tf.identity, tensors)

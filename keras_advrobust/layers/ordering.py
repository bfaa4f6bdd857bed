"""Orders the passes of a step, so that only one pass's activations are in memory at a time."""

from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

Nest = TypeVar("Nest")


def is_in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def after(earlier: Any, tensors: Nest) -> Nest:
    """Returns `tensors`, but only once every tensor in the nest `earlier` has been computed."""
    awaited = [x for x in tf.nest.flatten(earlier) if x is not None]
    if awaited and is_in_xla():
        # XLA ignores control dependencies. The barrier also keeps it from merging two passes.
        present = [x for x in tf.nest.flatten(tensors) if x is not None]
        passed = iter(xla.optimization_barrier(*present, *awaited))
        return tf.nest.map_structure(lambda x: None if x is None else next(passed), tensors)
    with tf.control_dependencies(awaited):
        return tf.nest.map_structure(tf.identity, tensors)

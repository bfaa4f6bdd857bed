"""Orders the passes of a step, so that only one pass's activations are in memory at a time."""

from typing import Any, TypeVar

import tensorflow as tf

Nest = TypeVar("Nest")


def after(earlier: Any, tensors: Nest) -> Nest:
    """Returns `tensors`, but only once every tensor in the nest `earlier` has been computed."""
    with tf.control_dependencies([x for x in tf.nest.flatten(earlier) if x is not None]):
        return tf.nest.map_structure(tf.identity, tensors)

"""Orders the passes of a step, so that only one pass's activations are in memory at a time."""

from typing import Any

import tensorflow as tf


def after(earlier: Any, tensor: tf.Tensor) -> tf.Tensor:
    """Returns `tensor`, but only once every tensor in the nest `earlier` has been computed."""
    with tf.control_dependencies([x for x in tf.nest.flatten(earlier) if x is not None]):
        return tf.identity(tensor)

"""Keeps the graph that reads one image small."""

from collections.abc import Callable

import tensorflow as tf


def subgraph(function: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    """Traces a function of bytes once, and keeps it a single operation in its callers' graphs.

    Inlined, a branch that is not taken still costs time for each of its operations.
    """
    signature, attributes = [tf.TensorSpec([], tf.string)], {"_noinline": True}
    return tf.function(function, signature, autograph=False, experimental_attributes=attributes)

"""Graphs that serve every batch size, so that a shrinking batch never causes a retrace."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

Output = TypeVar("Output")


def trace_for_any_batch(function: Callable[..., Output]) -> Callable[..., Output]:
    """Like `tf.function`, but with the first axis of every argument left open.

    Python numbers become tensors too, so only a new image size makes a new graph.
    """
    graphs: dict[tuple[tf.TensorSpec, ...], Callable[..., Output]] = {}

    def run(*arguments: Any) -> Output:
        tensors = tf.nest.map_structure(tf.convert_to_tensor, arguments)
        signature = tf.nest.map_structure(_with_open_batch, tensors)
        key = tuple(tf.nest.flatten(signature))
        if key not in graphs:
            graphs[key] = tf.function(function, input_signature=signature)
        return graphs[key](*tensors)

    return run


def _with_open_batch(tensor: tf.Tensor) -> tf.TensorSpec:
    shape = [None, *tensor.shape[1:]] if tensor.shape.rank else []
    return tf.TensorSpec(shape, tensor.dtype)

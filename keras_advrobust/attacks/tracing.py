"""Graphs that serve every batch size, so that a shrinking batch never causes a retrace."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from keras_advrobust.distributed import replica_count, spread

Output = TypeVar("Output")


def trace_for_any_batch(function: Callable[..., Output]) -> Callable[..., Output]:
    """Like `tf.function`, but with the first axis of every argument left open.

    Python numbers become tensors too, so only a new image size makes a new graph. Under a
    strategy the replicas share the batch, so the rows of the result must be independent.
    """
    graphs: dict[tuple[Any, ...], Callable[..., Output]] = {}

    def run(*arguments: Any) -> Output:
        if replica_count() > 1:  # a part of a function that is already spread
            return function(*arguments)
        tensors = [tf.convert_to_tensor(value) for value in tf.nest.flatten(arguments)]
        key = tf.distribute.get_strategy(), *(tuple(tensor.shape)[1:] for tensor in tensors)
        if key not in graphs:

            def with_flat_arguments(*values: tf.Tensor) -> Output:
                return spread(function)(*tf.nest.pack_sequence_as(layout, values))

            layout = tf.nest.map_structure(lambda _: None, arguments)
            # AutoGraph would slow the tracing and turn a UserError into its own StagingError.
            traced = tf.function(with_flat_arguments, autograph=False)
            graphs[key] = traced.get_concrete_function(*map(_with_open_batch, tensors))
        return graphs[key](*tensors)

    return run


def _with_open_batch(tensor: tf.Tensor) -> tf.TensorSpec:
    shape = [None, *tensor.shape[1:]] if tensor.shape.rank else []
    return tf.TensorSpec(shape, tensor.dtype)

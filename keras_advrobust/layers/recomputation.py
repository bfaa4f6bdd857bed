"""Gradient checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.distributed import replicas
from keras_advrobust.layers import stateless
from keras_advrobust.layers.split_batch_norm import with_all_branches
from keras_advrobust.utils.private_api import is_in_xla
from keras_advrobust.utils.runtime import scoped_value, with_dependencies

_enabled = contextvars.ContextVar("recomputing", default=False)


def recomputing(enabled: bool = True) -> contextlib.AbstractContextManager[bool]:
    """Turns `recomputed` on for whatever is traced inside."""
    return scoped_value(_enabled, enabled)


def recomputed(block: keras.Layer, *inputs: Any, **options: Any) -> Any:
    """Returns `block(*inputs, **options)`, with gradient checkpointing if `recomputing` is on.

    `inputs` and the result are nests of float tensors. The second run reuses the first one's
    `norm_mode`, seeds, weights and all-reduce results, and changes no statistics.
    """
    if not _enabled.get():
        return block(*inputs, **options)
    variables, context = with_all_branches(block), contextvars.copy_context()
    count = len(variables)
    updates: stateless.Updates = {}
    results = []

    def run(tensors: list[tf.Tensor]) -> tuple[Any, stateless.Updates]:
        values, arguments = tensors[:count], tensors[count:]
        arguments = tf.nest.pack_sequence_as(inputs, arguments)
        return stateless.call_with(variables, values, lambda: block(*arguments, **options))

    @tf.custom_gradient
    def forward(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable]:
        def run_again(sources: list[tf.Tensor]) -> Any:
            with replicas.replay_all_reduces(sums):
                return run(sources)[0]

        def backward(*upstream: tf.Tensor) -> list[tf.Tensor | None]:
            sources = [*tensors[:count], *with_dependencies(upstream, tensors[count:])]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch([source for source in sources if source.dtype.is_floating])
                outputs = tf.nest.flatten(context.run(run_again, sources))
            gradients = tape.gradient(outputs, sources, list(upstream))
            weight_gradients, input_gradients = gradients[:count], gradients[count:]
            # XLA would delay the weight gradients, and keep every block's activations for them.
            # Outside XLA, this dependency would force an attack to compute weight gradients.
            if is_in_xla():
                input_gradients = with_dependencies(weight_gradients, input_gradients)
            return [*weight_gradients, *input_gradients]

        # Without `stop_gradient`, an active tape would record and keep every activation.
        with replicas.record_all_reduces() as sums:
            result, changed = run([tf.stop_gradient(tensor) for tensor in tensors])
        results.append(result)
        updates.update(changed)
        return tf.nest.flatten(result), backward

    outputs = forward(*stateless.read(variables), *tf.nest.flatten(inputs))
    stateless.assign(variables, updates)
    return tf.nest.pack_sequence_as(results[0], tf.nest.flatten(outputs))

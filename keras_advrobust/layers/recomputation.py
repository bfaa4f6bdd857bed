"""Trades time for memory: a block keeps only its inputs, and runs again in the backward pass."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.distributed import replicas
from keras_advrobust.layers import stateless
from keras_advrobust.layers.split_batch_norm import with_all_branches
from keras_advrobust.utils.private_api import is_in_xla
from keras_advrobust.utils.runtime import after

_enabled = contextvars.ContextVar("recomputing", default=False)


@contextlib.contextmanager
def recomputing(enabled: bool = True) -> Iterator[None]:
    """Turns `recomputed` on for whatever is traced inside."""
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def recomputed(block: keras.Layer, *inputs: Any, **options: Any) -> Any:
    """Returns `block(*inputs, **options)`. `inputs` and the result are nests of float tensors.

    The second run sees the mode flag, the seeds, the weights and the sums over replicas of the
    first, and changes no statistics.
    """
    if not _enabled.get():
        return block(*inputs, **options)
    variables, scopes = with_all_branches(block), contextvars.copy_context()
    updates: stateless.Updates = {}
    results = []

    def run(tensors: list[tf.Tensor]) -> tuple[Any, stateless.Updates]:
        values, arguments = tensors[: len(variables)], tensors[len(variables) :]
        arguments = tf.nest.pack_sequence_as(inputs, arguments)
        return stateless.call_with(variables, values, lambda: block(*arguments, **options))

    @tf.custom_gradient
    def forward(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable]:
        def run_again(sources: list[tf.Tensor]) -> Any:
            with replicas.replaying(sums):
                return run(sources)[0]

        def backward(*upstream: tf.Tensor) -> list[tf.Tensor | None]:
            sources = [*tensors[: len(variables)], *after(upstream, tensors[len(variables) :])]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch([source for source in sources if source.dtype.is_floating])
                outputs = tf.nest.flatten(scopes.run(run_again, sources))
            gradients = tape.gradient(outputs, sources, list(upstream))
            to_weights, to_inputs = gradients[: len(variables)], gradients[len(variables) :]
            # XLA would put off the weights' gradients, and keep every block's activations for them.
            # It drops those that an attack does not use, which a plain graph would have to compute.
            if is_in_xla():
                to_inputs = after(to_weights, to_inputs)
            return [*to_weights, *to_inputs]

        # Without the stop, an active tape would record, and so keep, every activation.
        with replicas.recording() as sums:
            result, changed = run([tf.stop_gradient(tensor) for tensor in tensors])
        results.append(result)
        updates.update(changed)
        return tf.nest.flatten(result), backward

    outputs = forward(*stateless.read(variables), *tf.nest.flatten(inputs))
    stateless.assign(variables, updates)
    return tf.nest.pack_sequence_as(results[0], tf.nest.flatten(outputs))

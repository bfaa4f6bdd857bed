"""XLA for mirrored replicas, where a compiled function can neither hold variables nor sync."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.layers import stateless


class ReplicaXla:
    """Compiles functions of `variables` without state. One trace serves every replica."""

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._variables = variables
        self._traces: dict[tuple, Callable[..., Any]] = {}

    def __call__(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function`, or the one that had this name before."""

        def pure(values: list[tf.Tensor], arguments: Any) -> Any:
            with tf.device(None):  # or it would stay on the replica that traced it
                return stateless.call_with(self._variables, values, lambda: function(*arguments))

        values = stateless.read(self._variables)
        key = name, *((tuple(x.shape), x.dtype) for x in tf.nest.flatten(arguments))
        if key not in self._traces:
            compiled = tf.function(pure, jit_compile=True, autograph=False)
            self._traces[key] = compiled.get_concrete_function(values, arguments)
        result, updates = self._traces[key](values, arguments)
        stateless.assign(self._variables, updates)
        return result

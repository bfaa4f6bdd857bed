"""Every use of TensorFlow's and Keras's private APIs. setup.py bounds their versions for these."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

optimization_barrier = xla.optimization_barrier


def is_in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def noinline_function(function: Callable[..., Any], signature: Any = None) -> Callable[..., Any]:
    """Returns a `tf.function` that stays a single operation in its callers' graphs."""
    attributes = {"_noinline": True}
    return tf.function(function, signature, autograph=False, experimental_attributes=attributes)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it, at any depth."""
    return model._flatten_layers()


class OptimizerInternals(keras.Optimizer):
    """A mixin for Keras's SGD or Adam, for gradients that are already summed over the replicas."""

    takes_summed_gradients = True  # read by TrainingStep

    def _all_reduce_sum_gradients(self, gradients_and_weights: list) -> list:
        return gradients_and_weights

    def variable_key(self, variable: keras.Variable | tf.Variable) -> object:
        """The same for a Keras variable and for the per-replica copy that `update_step` gets."""
        return self._var_key(variable)

    def slots(self, variable: tf.Variable) -> list[keras.Variable]:
        """The optimizer's state for a weight: SGD's momentum, or Adam's momentum and velocity."""
        index = self._get_variable_index(variable)
        if isinstance(self, keras.optimizers.SGD):
            return [self.momentums[index]]
        return [self._momentums[index], self._velocities[index]]

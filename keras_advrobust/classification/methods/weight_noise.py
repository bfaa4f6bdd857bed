"""Adversarial weight perturbation, which CAP and AWP share."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.classification.methods.trades import TRADES
from keras_advrobust.layers.split_batch_norm import is_synchronized
from keras_advrobust.step import Gradients

KernelGroups = Sequence[Sequence[keras.Variable]]
"""The kernels of a group share one norm, as if they were one tensor."""


class WeightNoiseMethod(TRADES):
    """TRADES under adversarial noise on some of the network's trainable weights.

    Args:
        network: A built classifier, which is trained in place.
        groups: The weights that get noise.
        gamma: The noise's norm, as a fraction of its group's norm.
        noise_warmup_steps: How many training steps go without noise.
        **kwargs: The arguments of `TRADES`.
    """

    run_arguments = (*TRADES.run_arguments, "noise_warmup_steps")

    def __init__(
        self,
        network: keras.Model,
        groups: KernelGroups,
        *,
        gamma: float,
        noise_warmup_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        self.gamma, self.noise_warmup_steps = gamma, noise_warmup_steps
        # The closure hides the variables from Keras, which would track them as this model's own.
        self._groups = lambda: groups

    @property
    def noisy_kernels(self) -> list[keras.Variable]:
        return [kernel for group in self._groups() for kernel in group]

    def noise(self, directions: Gradients) -> contextlib.AbstractContextManager[None]:
        return weight_noise(self._groups(), directions, self.gamma)

    def noise_directions(self, losses: Callable[[], tf.Tensor], size: tf.Tensor) -> Gradients:
        """Returns a micro-batch's gradients for `noisy_kernels`, or zeros during the warm-up."""
        kernels = [kernel.value for kernel in self.noisy_kernels]

        def gradients() -> Gradients:
            with _restore_on_exit(self.network.non_trainable_variables):
                with tf.GradientTape(watch_accessed_variables=False) as tape:
                    tape.watch(kernels)
                    loss = tf.reduce_sum(losses()) * (self.loss_scale() / size)
                directions = tape.gradient(loss, kernels, unconnected_gradients="zero")
                return [tf.convert_to_tensor(gradient) for gradient in directions]

        if not self.noise_warmup_steps:
            return gradients()
        is_after_warmup = self.steps_taken() >= self.noise_warmup_steps
        if is_synchronized(self.network):
            return [tf.where(is_after_warmup, gradient, 0.0) for gradient in gradients()]
        return tf.cond(is_after_warmup, gradients, lambda: [tf.zeros(k.shape) for k in kernels])


@contextlib.contextmanager
def weight_noise(
    groups: KernelGroups, directions: Sequence[tf.Tensor], gamma: float
) -> Iterator[None]:
    """Moves each group along its kernels' directions by `gamma` times its norm, inside the scope.

    A direction of all zeros, or one that overflowed, leaves its group where it is.
    """
    remaining = iter(directions)
    with _restore_on_exit([kernel for group in groups for kernel in group]):
        for group in groups:
            values = _flatten([kernel.value for kernel in group])
            scale = gamma * tf.norm(values)
            values += scale * _unit_vector(_flatten([next(remaining) for _ in group]))
            parts = tf.split(values, [tf.TensorShape(k.shape).num_elements() for k in group])
            for kernel, part in zip(group, parts, strict=True):
                kernel.assign(tf.reshape(part, kernel.shape))
        yield


@contextlib.contextmanager
def _restore_on_exit(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """Restores `variables` bit for bit on exit, which subtracting the change would not do."""
    originals = [tf.identity(variable.value) for variable in variables]
    try:
        yield
    finally:
        for variable, original in zip(variables, originals, strict=True):
            variable.assign(original)


def _flatten(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def _unit_vector(direction: tf.Tensor) -> tf.Tensor:
    # A confident network's gradient would underflow when squared, so it is scaled up first.
    direction = tf.math.divide_no_nan(direction, tf.reduce_max(tf.abs(direction)))
    length = tf.norm(direction)
    return tf.where(length > 0, direction / length, 0.0)

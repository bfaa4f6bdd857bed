"""Moves weights along a gradient for a while, and puts them back bit for bit."""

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
        network: As for `TRADES`, whose other arguments it takes too.
        groups: The weights that get noise.
        gamma: The noise's norm as a share of its group's.
        noise_warmup_steps: How many training steps go without noise.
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
        # Keras would count variables in an attribute among this object's own.
        self._groups = lambda: groups

    @property
    def noisy_kernels(self) -> list[keras.Variable]:
        return [kernel for group in self._groups() for kernel in group]

    def noise(self, directions: Gradients) -> contextlib.AbstractContextManager[None]:
        return weight_noise(self._groups(), directions, self.gamma)

    def noise_directions(self, losses: Callable[[], tf.Tensor], size: tf.Tensor) -> Gradients:
        """A micro-batch's share of the gradient for `noisy_kernels`, or zeros in the warm-up."""
        kernels = [kernel.value for kernel in self.noisy_kernels]

        def gradients() -> Gradients:
            with restored(self.network.non_trainable_variables):
                with tf.GradientTape(watch_accessed_variables=False) as tape:
                    tape.watch(kernels)
                    loss = tf.reduce_sum(losses()) * (self.loss_scale() / size)
                found = tape.gradient(loss, kernels, unconnected_gradients="zero")
                return [tf.convert_to_tensor(gradient) for gradient in found]

        if not self.noise_warmup_steps:
            return gradients()
        is_due = self.steps_taken() >= self.noise_warmup_steps
        if is_synchronized(self.network):
            return [tf.where(is_due, gradient, 0.0) for gradient in gradients()]
        return tf.cond(is_due, gradients, lambda: [tf.zeros(k.shape) for k in kernels])


@contextlib.contextmanager
def restored(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """Undoes whatever is assigned to `variables` inside. Subtracting a change would round."""
    originals = [tf.identity(variable.value) for variable in variables]
    try:
        yield
    finally:
        for variable, original in zip(variables, originals, strict=True):
            variable.assign(original)


@contextlib.contextmanager
def weight_noise(
    groups: KernelGroups, directions: Sequence[tf.Tensor], gamma: float
) -> Iterator[None]:
    """Moves each group along its kernels' directions by `gamma` times its norm, until the exit.

    A direction of all zeros, or one that overflowed, leaves its group where it is.
    """
    remaining = iter(directions)
    with restored([kernel for group in groups for kernel in group]):
        for group in groups:
            values = _joined([kernel.value for kernel in group])
            values += gamma * tf.norm(values) * _unit(_joined([next(remaining) for _ in group]))
            parts = tf.split(values, [tf.TensorShape(k.shape).num_elements() for k in group])
            for kernel, part in zip(group, parts, strict=True):
                kernel.assign(tf.reshape(part, kernel.shape))
        yield


def _joined(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def _unit(direction: tf.Tensor) -> tf.Tensor:
    # The squares of a confident network's gradient underflow unless it is scaled up first.
    direction = tf.math.divide_no_nan(direction, tf.reduce_max(tf.abs(direction)))
    length = tf.norm(direction)
    return tf.where(length > 0, direction / length, 0.0)

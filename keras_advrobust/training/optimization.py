"""SGD, Adam and Muon with per-weight learning rates, and their learning-rate schedule.

SGD and Adam compute Keras's updates, but with one fused op per weight. Keras's own take over twice
as long to trace, and about half as long again to run.
"""

import dataclasses
import math
import types
from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf
from keras.optimizers import schedules

from keras_advrobust.errors import UserError
from keras_advrobust.utils.private_api import OptimizerInternals
from keras_advrobust.utils.validation import require_positive

# The RMS of a Muon update at a learning rate of 1. It is near Adam's, so one rate serves both.
_MUON_UPDATE_RMS = 0.35


@dataclasses.dataclass(frozen=True)
class Optimization:
    """The optimizer and its schedule: a warm-up from a tenth of the peak, then cosine decay to 0.

    Args:
        optimizer: "sgd" (momentum 0.9), "adam" or "muon". Muon leaves a pretrained backbone,
            depthwise kernels and vectors to Adam.
        learning_rate: The peak learning rate at `reference_batch_size`.
        reference_batch_size: At another batch size, the rate is scaled: linearly for SGD, and by
            the square root for the others.
        warmup_epochs: The length of the linear warm-up, at most a quarter of the stage.
        backbone_rate_factor: Multiplies the learning rate of a pretrained backbone.
        decoupled_weight_decay: Applies to every weight. With it, Adam is AdamW.
        adam_epsilon: The constant that Adam adds to its denominator.
        step_decay: (factor, epochs). Replaces the warm-up and the cosine: the rate is multiplied
            by `factor` every so many epochs.
        early_rate_factor: Replaces `backbone_rate_factor` in the backbone's first layers, where
            robustness to noise and attack is learnt.
    """

    optimizer: str = "sgd"
    learning_rate: float = 0.08
    reference_batch_size: int = 64
    warmup_epochs: float = 1.0
    backbone_rate_factor: float = 1.0
    decoupled_weight_decay: float | None = None
    adam_epsilon: float = 1e-7
    step_decay: tuple[float, float] | None = None
    early_rate_factor: float | None = None

    def __post_init__(self) -> None:
        require_positive("`learning_rate`", self.learning_rate)
        if self.optimizer not in ("sgd", "adam", "muon"):
            raise UserError(
                f"Optimization.optimizer is 'sgd', 'adam' or 'muon', not {self.optimizer!r}."
            )

    def build(
        self,
        batch_size: int,
        steps: int,
        steps_per_epoch: float,
        backbone_variables: Sequence[keras.Variable] = (),
        rate_factor: float = 1.0,
        further_steps: Sequence[int] = (),
        early_variables: Sequence[keras.Variable] = (),
    ) -> keras.Optimizer:
        """Makes a stage's optimizer. After `steps`, it restarts for each of `further_steps`."""
        exponent = 1.0 if self.optimizer == "sgd" else 0.5
        rate_factor *= (batch_size / self.reference_batch_size) ** exponent
        peak, lengths = self.learning_rate * rate_factor, [steps, *further_steps]
        parts = [self._schedule(peak, length, steps_per_epoch) for length in lengths]
        schedule = _SequentialSchedule(parts, lengths) if further_steps else parts[0]
        decay = self.decoupled_weight_decay
        if self.optimizer == "sgd":
            optimizer = PerWeightSGD(schedule, momentum=0.9, weight_decay=decay)
        else:
            cls = PerWeightMuon if self.optimizer == "muon" else PerWeightAdam
            optimizer = cls(schedule, epsilon=self.adam_epsilon, weight_decay=decay)
        optimizer.mark_pretrained(backbone_variables, self.backbone_rate_factor)
        if self.early_rate_factor is not None:
            optimizer.mark_pretrained(early_variables, self.early_rate_factor)
        return optimizer

    def _schedule(
        self, peak: float, steps: int, steps_per_epoch: float
    ) -> schedules.LearningRateSchedule:
        if self.step_decay is not None:
            factor, epochs = self.step_decay
            return schedules.ExponentialDecay(
                peak, epochs * steps_per_epoch, factor, staircase=True
            )
        warmup = min(round(self.warmup_epochs * steps_per_epoch), steps // 4)
        if not warmup:
            return schedules.CosineDecay(peak, steps)
        return schedules.CosineDecay(
            peak / 10, steps - warmup, warmup_target=peak, warmup_steps=warmup
        )


@dataclasses.dataclass(eq=False)
class _SequentialSchedule(schedules.LearningRateSchedule):
    parts: Sequence[schedules.LearningRateSchedule]
    lengths: Sequence[int]

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        rate, step = 0.0, tf.convert_to_tensor(step)
        for part, length in zip(self.parts, self.lengths, strict=True):
            rate = tf.where(step >= 0, part(step), rate)
            step -= length
        return rate


class _PerWeightRate(OptimizerInternals):
    _rate_factors: Mapping[object, float] = types.MappingProxyType({})  # Keras would track a dict

    def mark_pretrained(self, weights: Sequence[keras.Variable], rate_factor: float) -> None:
        factors = dict.fromkeys(map(self.variable_key, weights), rate_factor)
        self._rate_factors = types.MappingProxyType({**self._rate_factors, **factors})

    def _scale_rate(self, rate: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
        factor = self._rate_factors.get(self.variable_key(variable), 1)
        return rate if factor == 1 else rate * factor


class PerWeightSGD(_PerWeightRate, keras.optimizers.SGD):
    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        (momentum,) = self.slots(variable)
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=momentum.value.handle,
            lr=self._scale_rate(rate, variable),
            grad=gradient,
            momentum=self.momentum,
        )


class PerWeightAdam(_PerWeightRate, keras.optimizers.Adam):
    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        momentum, velocity = self.slots(variable)
        step = tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.value.handle,
            v=velocity.value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=self._scale_rate(rate, variable),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class PerWeightMuon(PerWeightAdam):
    """Steps along the orthogonalised Nesterov momentum of each kernel (Jordan et al., 2024).

    Keras's own Muon leaves convolutions to Adam, so it does nothing for a convolutional network.
    """

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        shape, is_pretrained = variable.shape, self.variable_key(variable) in self._rate_factors
        if shape.rank < 2 or shape[-1] == 1 or is_pretrained:
            super().update_step(gradient, variable, rate)
            return
        stored, _ = self.slots(variable)
        momentum = self.beta_1 * stored.value + gradient
        self.assign(stored, momentum)
        direction = _orthogonalize(tf.reshape(self.beta_1 * momentum + gradient, [-1, shape[-1]]))
        length = _MUON_UPDATE_RMS * math.sqrt(max(direction.shape))
        self.assign_sub(variable, rate * length * tf.reshape(direction, shape))


def _orthogonalize(matrix: tf.Tensor) -> tf.Tensor:
    """Brings the singular values to about 1, by five Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return tf.transpose(_orthogonalize(tf.transpose(matrix)))
    matrix = tf.math.l2_normalize(matrix, epsilon=1e-24)
    for _ in range(5):
        gram = tf.matmul(matrix, matrix, transpose_b=True)
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix

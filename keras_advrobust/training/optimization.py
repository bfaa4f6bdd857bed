"""The optimizer of a `TrainingStep`, and its learning-rate schedule."""

import dataclasses
import math
import types
from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf
from keras.optimizers import schedules

from keras_advrobust.errors import UserError
from keras_advrobust.utils.validation import require_positive

# The root mean square at a rate of 1. It is near Adam's, so that one rate serves both.
_MUON_UPDATE_SIZE = 0.35


@dataclasses.dataclass(frozen=True)
class Optimization:
    """A linear warm-up from a tenth of the peak rate, then a cosine down to 0.

    Args:
        optimizer: "sgd" (momentum 0.9), "adam", or "muon", which leaves a pretrained backbone,
            depthwise kernels and vectors to Adam.
        learning_rate: The peak at `reference_batch_size`. It follows the batch size: in
            proportion for SGD, and by the square root for the others.
        warmup_epochs: Cut to a quarter of the run if that is shorter.
        backbone_rate_factor: Multiplies the rate of the backbone's weights.
        decoupled_weight_decay: Of every weight. With it, Adam is AdamW.
        step_decay: (factor, epochs). Replaces warm-up and cosine by a drop every so many epochs.
        early_rate_factor: Replaces `backbone_rate_factor` in the layers nearest the image, where
            resistance to noise and attack is learnt.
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
        require_positive("LEARNING_RATE", self.learning_rate)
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
        """Each of `further_steps` repeats the schedule over that length, once `steps` are done."""
        exponent = 1.0 if self.optimizer == "sgd" else 0.5
        rate_factor *= (batch_size / self.reference_batch_size) ** exponent
        peak, lengths = self.learning_rate * rate_factor, [steps, *further_steps]
        parts = [self._schedule(peak, length, steps_per_epoch) for length in lengths]
        schedule = _InTurn(parts, lengths) if further_steps else parts[0]
        decay = self.decoupled_weight_decay
        if self.optimizer == "sgd":
            optimizer = PerWeightSGD(schedule, momentum=0.9, weight_decay=decay)
        else:
            kind = PerWeightMuon if self.optimizer == "muon" else PerWeightAdam
            optimizer = kind(schedule, epsilon=self.adam_epsilon, weight_decay=decay)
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
class _InTurn(schedules.LearningRateSchedule):
    parts: Sequence[schedules.LearningRateSchedule]
    lengths: Sequence[int]

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        rate, step = 0.0, tf.convert_to_tensor(step)
        for part, length in zip(self.parts, self.lengths, strict=True):
            rate = tf.where(step >= 0, part(step), rate)
            step -= length
        return rate


class _PerWeightRate(keras.Optimizer):
    takes_summed_gradients = True  # tells TrainingStep, which has summed them already
    _rate_factors: Mapping[object, float] = types.MappingProxyType({})  # a dict would be tracked

    def _all_reduce_sum_gradients(self, gradients_and_weights: list) -> list:
        return gradients_and_weights

    def mark_pretrained(self, weights: Sequence[keras.Variable], rate_factor: float) -> None:
        # `update_step` is given backend variables, which only `_var_key` can match.
        factors = dict.fromkeys(map(self._var_key, weights), rate_factor)
        self._rate_factors = types.MappingProxyType({**self._rate_factors, **factors})

    def is_pretrained(self, variable: tf.Variable) -> bool:
        return self._var_key(variable) in self._rate_factors

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        if (factor := self._rate_factors.get(self._var_key(variable), 1)) != 1:
            rate = rate * factor
        super().update_step(gradient, variable, rate)


class _FusedSGD(keras.optimizers.SGD):
    """Keras's update as one operation, which is quicker to trace and passes over memory once."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=self.momentums[self._get_variable_index(variable)].value.handle,
            lr=rate,
            grad=gradient,
            momentum=self.momentum,
        )


class PerWeightSGD(_PerWeightRate, _FusedSGD):
    pass


class _FusedAdam(keras.optimizers.Adam):
    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        index, step = self._get_variable_index(variable), tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class PerWeightAdam(_PerWeightRate, _FusedAdam):
    pass


class PerWeightMuon(PerWeightAdam):
    """Steps along the orthogonalised Nesterov momentum of each kernel (Jordan et al., 2024).

    Keras's own Muon leaves convolutions to Adam, and a detector has nothing else.
    """

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        shape = variable.shape
        if shape.rank < 2 or shape[-1] == 1 or self.is_pretrained(variable):
            super().update_step(gradient, variable, rate)
            return
        stored = self._momentums[self._get_variable_index(variable)]
        momentum = self.beta_1 * stored.value + gradient
        self.assign(stored, momentum)
        direction = _orthogonalized(tf.reshape(self.beta_1 * momentum + gradient, [-1, shape[-1]]))
        length = _MUON_UPDATE_SIZE * math.sqrt(max(direction.shape))
        self.assign_sub(variable, rate * length * tf.reshape(direction, shape))


def _orthogonalized(matrix: tf.Tensor) -> tf.Tensor:
    """Brings the singular values to about 1, by five Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return tf.transpose(_orthogonalized(tf.transpose(matrix)))
    matrix = tf.math.l2_normalize(matrix, epsilon=1e-24)
    for _ in range(5):
        gram = tf.matmul(matrix, matrix, transpose_b=True)
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix

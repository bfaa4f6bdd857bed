"""The optimizer and its learning-rate schedule."""

import dataclasses
from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.settings import require_positive


@dataclasses.dataclass(frozen=True)
class Optimization:
    """A linear warm-up from a tenth of the peak rate, then a cosine down to 0.

    Args:
        optimizer: "sgd" (momentum 0.9) or "adam".
        learning_rate: The peak at `reference_batch_size`. It follows the batch size: in
            proportion for SGD, and by the square root for Adam.
        warmup_epochs: Cut to a quarter of the run if that is shorter.
        backbone_rate_factor: Multiplies the rate of the backbone's weights.
    """

    optimizer: str = "sgd"
    learning_rate: float = 0.08
    reference_batch_size: int = 64
    warmup_epochs: float = 1.0
    backbone_rate_factor: float = 1.0

    def __post_init__(self) -> None:
        require_positive("LEARNING_RATE", self.learning_rate)
        if self.optimizer not in ("sgd", "adam"):
            raise UserError(f"Optimization.optimizer is 'sgd' or 'adam', not {self.optimizer!r}.")

    def build(
        self,
        batch_size: int,
        steps: int,
        steps_per_epoch: float,
        backbone_weights: Sequence[keras.Variable] = (),
    ) -> keras.Optimizer:
        exponent = 1.0 if self.optimizer == "sgd" else 0.5
        peak = self.learning_rate * (batch_size / self.reference_batch_size) ** exponent
        warmup = min(round(self.warmup_epochs * steps_per_epoch), steps // 4)
        schedule = keras.optimizers.schedules.CosineDecay(
            peak / 10 if warmup else peak,
            steps - warmup,
            warmup_target=peak if warmup else None,
            warmup_steps=warmup,
        )
        optimizer = (
            PerWeightSGD(schedule, momentum=0.9)
            if self.optimizer == "sgd"
            else PerWeightAdam(schedule)
        )
        if self.backbone_rate_factor != 1:
            optimizer.slow_down(backbone_weights, self.backbone_rate_factor)
        return optimizer


class _PerWeightRate(keras.Optimizer):
    _slow_keys: frozenset[object] = frozenset()

    def slow_down(self, weights: Sequence[keras.Variable], factor: float) -> None:
        # `update_step` is given backend variables, which only `_var_key` can match.
        self._slow_keys = frozenset(map(self._var_key, weights))
        self._slow_factor = factor

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        if self._var_key(variable) in self._slow_keys:
            rate = rate * self._slow_factor
        super().update_step(gradient, variable, rate)


class PerWeightSGD(_PerWeightRate, keras.optimizers.SGD):
    pass


class PerWeightAdam(_PerWeightRate, keras.optimizers.Adam):
    pass

"""FGSM, R-FGSM, PGD and MIM: signed steps up the cross-entropy, from different starts."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks import losses
from keras_advrobust.attacks.base import Batch, Report, SingleAttack
from keras_advrobust.attacks.classifier import trace_for_any_batch
from keras_advrobust.attacks.signed_gradient import LEVEL, random_signs, run_pgd, uniform_noise
from keras_advrobust.errors import UserError


class _CrossEntropyAscent(SingleAttack):
    def _momentum(self) -> float:
        return 0.0

    @functools.cached_property
    def _ascend(self) -> Callable[[Batch, tf.Tensor, tf.Tensor, int], tf.Tensor]:
        def run(batch: Batch, start: tf.Tensor, step_size: tf.Tensor, steps: int) -> tf.Tensor:
            def objective(candidates: tf.Tensor) -> tf.Tensor:
                return losses.log_odds_of_error(self.classifier.logits(candidates), batch.labels)

            return run_pgd(
                objective,
                batch.images,
                batch.project(start),
                radius=batch.radius,
                step_size=step_size,
                steps=steps,
                momentum=self._momentum(),
            )

        return trace_for_any_batch(run)


class FGSM(_CrossEntropyAscent):
    """One step of size epsilon."""

    name = "fgsm"

    def perturb(self, batch: Batch, random: np.random.Generator, report: Report) -> tf.Tensor:
        return self._ascend(batch, batch.images, batch.radius, 1)


class RFGSM(_CrossEntropyAscent):
    """Half of epsilon in a random direction, then one step of the other half."""

    name = "rfgsm"

    def perturb(self, batch: Batch, random: np.random.Generator, report: Report) -> tf.Tensor:
        half = batch.radius / 2
        signs = random_signs(random, batch.images.shape)
        return self._ascend(batch, batch.images + half * signs, half, 1)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PGD(_CrossEntropyAscent):
    """Projected gradient descent from a uniform random start. Its last iterate counts.

    Attributes:
        step_size: In 8-bit levels. None is a quarter of epsilon.
        restarts: The number of runs in all. Later ones take only the samples that still stand.
    """

    name = "pgd"

    steps: int = 10
    step_size: float | None = None
    restarts: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_size is not None and not self.step_size > 0:
            raise UserError(f"step_size is {self.step_size}. Give it in 8-bit levels, above 0.")

    def rounds(self, class_count: int) -> list[int]:
        return super().rounds(class_count) * self.restarts

    def perturb(self, batch: Batch, random: np.random.Generator, report: Report) -> tf.Tensor:
        start = batch.images + batch.radius * uniform_noise(random, batch.images.shape)
        step_size = batch.radius / 4 if self.step_size is None else float(self.step_size * LEVEL)
        return self._ascend(batch, start, step_size, self.steps)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MIM(PGD):
    """PGD along the running sum of normalised gradients, which decays by `momentum`."""

    name = "mim"

    momentum: float = 1.0

    def _momentum(self) -> float:
        return self.momentum

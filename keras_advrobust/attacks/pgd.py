"""FGSM, R-FGSM, PGD and MIM, which maximise the cross-entropy by signed-gradient steps."""

import dataclasses

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks import losses
from keras_advrobust.attacks.base import Attack, Batch, BatchProgress
from keras_advrobust.attacks.classifier import traced_method
from keras_advrobust.attacks.signed_gradient import (
    EPSILON_UNIT,
    random_signs,
    run_pgd,
    uniform_noise,
)
from keras_advrobust.errors import UserError


class _SignedGradientAttack(Attack):
    def _momentum(self) -> float:
        return 0.0

    @traced_method
    def _run_pgd(
        self, batch: Batch, start: tf.Tensor, step_size: tf.Tensor, steps: int
    ) -> tf.Tensor:
        return run_pgd(
            lambda x: losses.log_odds_of_error(self.classifier.logits(x), batch.labels),
            batch.images,
            batch.project(start),
            radius=batch.eps,
            step_size=step_size,
            steps=steps,
            momentum=self._momentum(),
        )


class FGSM(_SignedGradientAttack):
    """The fast gradient sign method: one step of size epsilon."""

    name = "fgsm"

    def perturb(self, batch: Batch, rng: np.random.Generator, progress: BatchProgress) -> tf.Tensor:
        return self._run_pgd(batch, batch.images, batch.eps, 1)


class RFGSM(_SignedGradientAttack):
    """FGSM with a random start: epsilon / 2 with random signs, then one step of epsilon / 2."""

    name = "rfgsm"

    def perturb(self, batch: Batch, rng: np.random.Generator, progress: BatchProgress) -> tf.Tensor:
        half = batch.eps / 2
        signs = random_signs(rng, batch.images.shape)
        return self._run_pgd(batch, batch.images + half * signs, half, 1)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PGD(_SignedGradientAttack):
    """Projected gradient descent from a uniform random start. Only the last iterate is scored.

    Args:
        steps: The number of steps in each run.
        step_size: In units of 1/255. None means epsilon / 4.
        restarts: The total number of runs. Each attacks only the samples that are still correct.
    """

    name = "pgd"

    steps: int = 10
    step_size: float | None = None
    restarts: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_size is not None and not self.step_size > 0:
            raise UserError(f"`step_size` is {self.step_size}. Give it in units of 1/255, above 0.")

    def perturb(self, batch: Batch, rng: np.random.Generator, progress: BatchProgress) -> tf.Tensor:
        start = batch.images + batch.eps * uniform_noise(rng, batch.images.shape)
        step_size = (
            batch.eps / 4 if self.step_size is None else float(self.step_size * EPSILON_UNIT)
        )
        return self._run_pgd(batch, start, step_size, self.steps)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MIM(PGD):
    """The momentum iterative method: PGD along a running sum of normalised gradients.

    Args:
        momentum: The decay of that sum. The other arguments are those of `PGD`.
    """

    name = "mim"

    momentum: float = 1.0

    def _momentum(self) -> float:
        return self.momentum

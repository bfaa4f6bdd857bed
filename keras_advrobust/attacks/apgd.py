"""Auto-PGD (Croce and Hein, 2020): PGD with momentum that halves its own step size."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks import losses
from keras_advrobust.attacks.base import Attack, Batch, BatchProgress, TargetedAttack
from keras_advrobust.attacks.classifier import traced_method
from keras_advrobust.attacks.search import run_search, select_rows
from keras_advrobust.attacks.signed_gradient import (
    evaluate_with_gradient,
    signed_step,
    uniform_noise,
)
from keras_advrobust.errors import UserError

_MOMENTUM = 0.25
_RHO = 0.75  # the step size is halved unless more than this fraction of steps increased the loss
_CLASSES_FOR_DLR = 3
_CLASSES_FOR_TARGETED_DLR = 4


class _State(NamedTuple):
    current: tf.Tensor  # not scored yet
    previous: tf.Tensor
    previous_loss: tf.Tensor
    best: tf.Tensor
    best_loss: tf.Tensor
    best_gradient: tf.Tensor
    step_size: tf.Tensor
    increases: tf.Tensor  # how many steps increased the loss since the last checkpoint
    loss_to_beat: tf.Tensor  # `best_loss` at the last checkpoint; -inf if that halved the step
    fooled: tf.Tensor


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _AutoPGD(Attack):
    steps: int = 100
    restarts: int = 1

    def _loss(self, batch: Batch, logits: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def perturb(self, batch: Batch, rng: np.random.Generator, progress: BatchProgress) -> tf.Tensor:
        noise = uniform_noise(rng, batch.images.shape)
        noise /= np.abs(noise).max(axis=(1, 2, 3), keepdims=True)
        start = batch.project(batch.images + batch.eps * noise)
        zeros = tf.zeros_like(batch.labels, tf.float32)
        state = _State(
            current=start,
            previous=start,
            previous_loss=zeros + np.inf,
            best=start,
            best_loss=zeros - np.inf,
            best_gradient=tf.zeros_like(start),
            step_size=2 * batch.eps,
            increases=zeros,
            loss_to_beat=zeros - np.inf,
            fooled=tf.zeros_like(batch.labels, tf.bool),
        )
        periods = checkpoint_periods(self.steps)

        def step(batch: Batch, state: _State, steps_taken: int) -> _State:
            momentum = _MOMENTUM if steps_taken else 0.0
            return self._step(batch, state, momentum, float(periods.get(steps_taken, 0)))

        return run_search(step, batch, state, self.steps + 1, progress)

    @traced_method
    def _step(self, batch: Batch, state: _State, momentum: tf.Tensor, period: tf.Tensor) -> _State:
        """Scores the iterate, adapts the step size at a checkpoint (`period` > 0), and steps."""
        logits, loss, gradient = evaluate_with_gradient(
            self.classifier.logits, functools.partial(self._loss, batch), state.current
        )
        fooled = losses.is_fooled(logits, batch.labels)
        improved = fooled | (loss > state.best_loss)
        best = select_rows(improved, state.current, state.best)
        best_gradient = select_rows(improved, gradient, state.best_gradient)
        best_loss = tf.where(improved, loss, state.best_loss)
        increases = state.increases + tf.cast(loss > state.previous_loss, tf.float32)

        is_checkpoint = period > 0
        stalled = (increases <= _RHO * period) | (best_loss <= state.loss_to_beat)
        halve = is_checkpoint & stalled
        step_size = select_rows(halve, state.step_size / 2, state.step_size)
        origin = select_rows(halve, best, state.current)
        gradient = select_rows(halve, best_gradient, gradient)

        stepped = signed_step(origin, gradient, step_size, batch.images, batch.eps)
        move = (1 - momentum) * (stepped - origin) + momentum * (origin - state.previous)
        return _State(
            current=batch.project(origin + move),
            previous=origin,
            previous_loss=loss,
            best=best,
            best_loss=best_loss,
            best_gradient=best_gradient,
            step_size=step_size,
            increases=tf.where(is_checkpoint, 0.0, increases),
            loss_to_beat=tf.where(
                is_checkpoint, tf.where(stalled, -np.inf, best_loss), state.loss_to_beat
            ),
            fooled=fooled,
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class APGD(_AutoPGD):
    """Untargeted Auto-PGD.

    Args:
        steps: The number of steps in each run.
        restarts: The total number of runs. Each attacks only the samples that are still correct.
        loss: "ce" for the cross-entropy, or "dlr" for the difference-of-logits ratio.
    """

    name = "apgd"

    loss: Literal["ce", "dlr"] = "ce"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss not in ("ce", "dlr"):
            raise UserError(f'`loss` is {self.loss!r}. Choose "ce" or "dlr".')

    def fallback_notes(self, num_classes: int) -> list[str]:
        return _dlr_fallback_notes(num_classes, _CLASSES_FOR_DLR) if self.loss == "dlr" else []

    def _loss(self, batch: Batch, logits: tf.Tensor) -> tf.Tensor:
        if self.loss == "ce":
            return losses.log_odds_of_error(logits, batch.labels)
        loss = losses.margin if logits.shape[1] < _CLASSES_FOR_DLR else losses.dlr
        return loss(logits, batch.labels)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TargetedAPGD(TargetedAttack, _AutoPGD):
    """Auto-PGD on the targeted DLR loss. It takes `steps`, `restarts` and `targets`."""

    name = "apgd_t"

    def fallback_notes(self, num_classes: int) -> list[str]:
        fewer_targets = super().fallback_notes(num_classes)
        return fewer_targets + _dlr_fallback_notes(num_classes, _CLASSES_FOR_TARGETED_DLR)

    def _loss(self, batch: Batch, logits: tf.Tensor) -> tf.Tensor:
        too_few = logits.shape[1] < _CLASSES_FOR_TARGETED_DLR
        loss = losses.targeted_margin if too_few else losses.targeted_dlr
        return loss(logits, batch.labels, batch.targets)


def checkpoint_periods(steps: int) -> dict[int, int]:
    """Maps each checkpoint, where the step size may be halved, to the steps since the last one."""
    period, decrement, shortest = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    periods = {}
    step = period
    while step <= steps:
        periods[step] = period
        period = max(period - decrement, shortest)
        step += period
    return periods


def _dlr_fallback_notes(num_classes: int, needed: int) -> list[str]:
    if num_classes >= needed:
        return []
    return [f"the logit margin replaces the DLR loss, which needs {needed} classes"]

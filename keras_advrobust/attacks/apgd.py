"""Auto-PGD (Croce and Hein, 2020): PGD with momentum that halves its own step size."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks import losses
from keras_advrobust.attacks.base import Batch, Report, SingleAttack, TargetedAttack
from keras_advrobust.attacks.classifier import trace_for_any_batch
from keras_advrobust.attacks.search import choose_rows, search
from keras_advrobust.attacks.signed_gradient import (
    evaluate_with_gradient,
    signed_step,
    uniform_noise,
)
from keras_advrobust.errors import UserError

_MOMENTUM = 0.25
_STALLED_SHARE_OF_RISES = 0.75
_CLASSES_FOR_DLR = 3
_CLASSES_FOR_TARGETED_DLR = 4


def review_windows(steps: int) -> dict[int, int]:
    """Maps each step after which the step size is reviewed to the steps since the last review."""
    window, shrink, shortest = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    windows = {}
    step = window
    while step <= steps:
        windows[step] = window
        window = max(window - shrink, shortest)
        step += window
    return windows


class _State(NamedTuple):
    current: tf.Tensor  # not scored yet
    previous: tf.Tensor
    previous_loss: tf.Tensor
    best: tf.Tensor
    best_loss: tf.Tensor
    best_gradient: tf.Tensor
    step_size: tf.Tensor
    rises: tf.Tensor  # of the loss, since the last review
    loss_to_beat: tf.Tensor  # by the next review; -inf if the last one halved the step
    fooled: tf.Tensor


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _AutoPGD(SingleAttack):
    steps: int = 100
    restarts: int = 1

    @abc.abstractmethod
    def _loss(self, batch: Batch, logits: tf.Tensor) -> tf.Tensor: ...

    def rounds(self, class_count: int) -> list[int]:
        return super().rounds(class_count) * self.restarts

    def perturb(self, batch: Batch, random: np.random.Generator, report: Report) -> tf.Tensor:
        noise = uniform_noise(random, batch.images.shape)
        noise /= np.abs(noise).max(axis=(1, 2, 3), keepdims=True)
        start = batch.project(batch.images + batch.radius * noise)
        zeros = tf.zeros_like(batch.labels, tf.float32)
        state = _State(
            current=start,
            previous=start,
            previous_loss=zeros + np.inf,
            best=start,
            best_loss=zeros - np.inf,
            best_gradient=tf.zeros_like(start),
            step_size=2 * batch.radius,
            rises=zeros,
            loss_to_beat=zeros - np.inf,
            fooled=tf.zeros_like(batch.labels, tf.bool),
        )
        windows = review_windows(self.steps)

        def step(batch: Batch, state: _State, steps_taken: int) -> _State:
            momentum = _MOMENTUM if steps_taken else 0.0
            return self._traced_step(batch, state, momentum, float(windows.get(steps_taken, 0)))

        return search(step, batch, state, self.steps + 1, report)

    @functools.cached_property
    def _traced_step(self) -> Callable[..., _State]:
        return trace_for_any_batch(self._step)

    def _step(self, batch: Batch, state: _State, momentum: tf.Tensor, window: tf.Tensor) -> _State:
        """Scores the current iterate, reviews the step size unless `window` is 0, and moves."""
        logits, loss, gradient = evaluate_with_gradient(
            self.classifier.logits, functools.partial(self._loss, batch), state.current
        )
        fooled = losses.is_fooled(logits, batch.labels)
        improved = fooled | (loss > state.best_loss)
        best = choose_rows(improved, state.current, state.best)
        best_gradient = choose_rows(improved, gradient, state.best_gradient)
        best_loss = tf.where(improved, loss, state.best_loss)
        rises = state.rises + tf.cast(loss > state.previous_loss, tf.float32)

        reviewing = window > 0
        stalled = (rises <= _STALLED_SHARE_OF_RISES * window) | (best_loss <= state.loss_to_beat)
        halving = reviewing & stalled
        step_size = choose_rows(halving, state.step_size / 2, state.step_size)
        origin = choose_rows(halving, best, state.current)
        gradient = choose_rows(halving, best_gradient, gradient)

        stepped = signed_step(origin, gradient, step_size, batch.images, batch.radius)
        move = (1 - momentum) * (stepped - origin) + momentum * (origin - state.previous)
        return _State(
            current=batch.project(origin + move),
            previous=origin,
            previous_loss=loss,
            best=best,
            best_loss=best_loss,
            best_gradient=best_gradient,
            step_size=step_size,
            rises=tf.where(reviewing, 0.0, rises),
            loss_to_beat=tf.where(
                reviewing, tf.where(stalled, -np.inf, best_loss), state.loss_to_beat
            ),
            fooled=fooled,
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class APGD(_AutoPGD):
    """Auto-PGD on the cross-entropy ("ce") or on the difference-of-logits ratio ("dlr")."""

    name = "apgd"

    loss: Literal["ce", "dlr"] = "ce"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss not in ("ce", "dlr"):
            raise UserError(f'loss is {self.loss!r}. Choose "ce" or "dlr".')

    def substitutions(self, class_count: int) -> list[str]:
        return _margin_for_dlr(class_count, _CLASSES_FOR_DLR) if self.loss == "dlr" else []

    def _loss(self, batch: Batch, logits: tf.Tensor) -> tf.Tensor:
        if self.loss == "ce":
            return losses.log_odds_of_error(logits, batch.labels)
        loss = losses.margin if logits.shape[1] < _CLASSES_FOR_DLR else losses.dlr
        return loss(logits, batch.labels)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TargetedAPGD(TargetedAttack, _AutoPGD):
    """Auto-PGD on the targeted difference-of-logits ratio."""

    name = "apgd_t"

    def substitutions(self, class_count: int) -> list[str]:
        fewer_targets = super().substitutions(class_count)
        return fewer_targets + _margin_for_dlr(class_count, _CLASSES_FOR_TARGETED_DLR)

    def _loss(self, batch: Batch, logits: tf.Tensor) -> tf.Tensor:
        too_few = logits.shape[1] < _CLASSES_FOR_TARGETED_DLR
        loss = losses.targeted_margin if too_few else losses.targeted_dlr
        return loss(logits, batch.labels, batch.targets)


def _margin_for_dlr(class_count: int, needed: int) -> list[str]:
    if class_count >= needed:
        return []
    return [f"the logit margin replaces the DLR loss, which needs {needed} classes"]

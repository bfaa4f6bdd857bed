"""The targeted Fast Adaptive Boundary attack (Croce and Hein, 2020)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks import losses
from keras_advrobust.attacks.base import Batch, Report, TargetedAttack
from keras_advrobust.attacks.classifier import trace_for_any_batch
from keras_advrobust.attacks.search import choose_rows, largest_change, per_image, search
from keras_advrobust.attacks.signed_gradient import evaluate_with_gradient

_OVERSHOOT = 1.05
_LARGEST_PULL_TO_ORIGINAL = 0.1
_RETREAT = 0.9
_NEGLIGIBLE_DISTANCE = 1e-7


class _State(NamedTuple):
    current: tf.Tensor
    best: tf.Tensor  # the nearest misclassified image; until there is one, the latest iterate
    best_distance: tf.Tensor
    fooled: tf.Tensor


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FAB(TargetedAttack):
    """Walks along the decision boundary towards the clean image, until it is within epsilon."""

    name = "fab"

    steps: int = 100

    def perturb(self, batch: Batch, random: np.random.Generator, report: Report) -> tf.Tensor:
        state = _State(
            current=batch.images,
            best=batch.images,
            best_distance=tf.fill(batch.labels.shape, np.inf),
            fooled=tf.zeros_like(batch.labels, tf.bool),
        )
        return search(self._traced_step, batch, state, self.steps, report)

    @functools.cached_property
    def _traced_step(self) -> Callable[..., _State]:
        return trace_for_any_batch(self._step)

    def _step(self, batch: Batch, state: _State, iteration: tf.Tensor) -> _State:
        _, height, normal = evaluate_with_gradient(
            self.classifier.logits,
            lambda logits: losses.targeted_margin(logits, batch.labels, batch.targets),
            state.current,
        )
        original_height = height + _total(normal * (batch.images - state.current))
        from_current = move_to_plane(state.current, normal, height)
        from_original = move_to_plane(batch.images, normal, original_height)
        near, far = largest_change(from_current), largest_change(from_original)
        pull = tf.minimum(tf.math.divide_no_nan(near, near + far), _LARGEST_PULL_TO_ORIGINAL)
        moved = per_image(1 - pull) * (state.current + _OVERSHOOT * from_current)
        moved += per_image(pull) * (batch.images + _OVERSHOOT * from_original)
        moved = tf.clip_by_value(moved, 0.0, 1.0)

        crossed = losses.is_fooled(self.classifier.forward(moved), batch.labels)
        offset = moved - batch.images
        distance = tf.where(crossed, largest_change(offset), np.inf)
        best_distance = tf.minimum(distance, state.best_distance)
        return _State(
            current=choose_rows(crossed, batch.images + _RETREAT * offset, moved),
            best=choose_rows(distance <= state.best_distance, moved, state.best),
            best_distance=best_distance,
            fooled=best_distance <= batch.radius[:, 0, 0, 0],
        )


def move_to_plane(points: tf.Tensor, normal: tf.Tensor, height: tf.Tensor) -> tf.Tensor:
    """The move of least L-infinity norm with `height + normal · move = 0`, inside [0, 1].

    `points` and `normal` are [B, H, W, C], and `height` is [B]. Where the plane misses the unit
    cube, the move ends in the corner nearest to it.
    """
    direction = -per_image(tf.sign(height)) * tf.sign(normal)
    room = tf.nn.relu(direction) - direction * points  # to the face of the cube that lies ahead
    weight = tf.abs(normal)

    # The height covered is concave and piecewise linear in the norm, so Newton's method climbs
    # from 0 to the exact answer in a few steps. That is far cheaper than sorting the pixels.
    def refine(norm: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        reach = tf.minimum(room, per_image(norm))
        covered = _total(weight * reach)
        slope = _total(weight * tf.sign(room - reach))
        rise = tf.maximum(tf.math.divide_no_nan(tf.abs(height) - covered, slope), 0.0)
        return tf.minimum(norm + rise, 1.0), tf.reduce_any(rise > _NEGLIGIBLE_DISTANCE)

    norm, _ = tf.while_loop(
        lambda _, rising: rising, refine, (tf.zeros_like(height), True), maximum_iterations=30
    )
    return direction * tf.minimum(room, per_image(norm))


def _total(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, axis=[1, 2, 3])

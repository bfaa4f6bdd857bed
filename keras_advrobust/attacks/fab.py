"""The targeted Fast Adaptive Boundary attack (Croce and Hein, 2020)."""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks import losses
from keras_advrobust.attacks.base import Batch, BatchProgress, TargetedAttack
from keras_advrobust.attacks.classifier import traced_method
from keras_advrobust.attacks.search import linf_norm, per_image, run_search, select_rows
from keras_advrobust.attacks.signed_gradient import evaluate_with_gradient

_ETA = 1.05  # overshoots the linearised boundary
_ALPHA_MAX = 0.1  # limits the bias towards the original image
_BETA = 0.9  # shrinks a perturbation that has crossed the boundary
_NEWTON_TOLERANCE = 1e-7


class _State(NamedTuple):
    current: tf.Tensor
    best: tf.Tensor  # the nearest misclassified image; until there is one, the latest iterate
    best_distance: tf.Tensor
    fooled: tf.Tensor


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FAB(TargetedAttack):
    """Follows the decision boundary towards the clean image, until it is within epsilon.

    Args:
        steps: The number of steps for each of the `targets` classes.
    """

    name = "fab"

    steps: int = 100

    def perturb(self, batch: Batch, rng: np.random.Generator, progress: BatchProgress) -> tf.Tensor:
        state = _State(
            current=batch.images,
            best=batch.images,
            best_distance=tf.fill(batch.labels.shape, np.inf),
            fooled=tf.zeros_like(batch.labels, tf.bool),
        )
        return run_search(self._step, batch, state, self.steps, progress)

    @traced_method
    def _step(self, batch: Batch, state: _State, iteration: tf.Tensor) -> _State:
        _, margin, normal = evaluate_with_gradient(
            self.classifier.logits,
            lambda logits: losses.targeted_margin(logits, batch.labels, batch.targets),
            state.current,
        )
        original_margin = margin + _sum_per_image(normal * (batch.images - state.current))
        from_current = project_to_hyperplane(state.current, normal, margin)
        from_original = project_to_hyperplane(batch.images, normal, original_margin)
        near, far = linf_norm(from_current), linf_norm(from_original)
        alpha = tf.minimum(tf.math.divide_no_nan(near, near + far), _ALPHA_MAX)
        moved = per_image(1 - alpha) * (state.current + _ETA * from_current)
        moved += per_image(alpha) * (batch.images + _ETA * from_original)
        moved = tf.clip_by_value(moved, 0.0, 1.0)

        crossed = losses.is_fooled(self.classifier.forward(moved), batch.labels)
        offset = moved - batch.images
        distance = tf.where(crossed, linf_norm(offset), np.inf)
        best_distance = tf.minimum(distance, state.best_distance)
        return _State(
            current=select_rows(crossed, batch.images + _BETA * offset, moved),
            best=select_rows(distance <= state.best_distance, moved, state.best),
            best_distance=best_distance,
            fooled=best_distance <= batch.eps[:, 0, 0, 0],
        )


def project_to_hyperplane(points: tf.Tensor, normal: tf.Tensor, margin: tf.Tensor) -> tf.Tensor:
    """Returns the move of least L-infinity norm with `margin + normal · move = 0`, inside [0, 1].

    `points` and `normal` are [B, H, W, C], and `margin` is [B]. Where the plane misses the unit
    cube, the move ends in the corner nearest to it.
    """
    direction = -per_image(tf.sign(margin)) * tf.sign(normal)
    headroom = tf.nn.relu(direction) - direction * points  # the distance to 0 or 1
    weight = tf.abs(normal)

    # The margin covered is concave and piecewise linear in the norm, so Newton's method gets
    # from 0 to the exact answer in a few steps. That is far cheaper than sorting the pixels.
    def newton_step(norm: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        change = tf.minimum(headroom, per_image(norm))
        covered = _sum_per_image(weight * change)
        slope = _sum_per_image(weight * tf.sign(headroom - change))
        increment = tf.maximum(tf.math.divide_no_nan(tf.abs(margin) - covered, slope), 0.0)
        return tf.minimum(norm + increment, 1.0), tf.reduce_any(increment > _NEWTON_TOLERANCE)

    norm, _ = tf.while_loop(
        lambda _, is_growing: is_growing,
        newton_step,
        (tf.zeros_like(margin), True),
        maximum_iterations=30,
    )
    return direction * tf.minimum(headroom, per_image(norm))


def _sum_per_image(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, axis=[1, 2, 3])

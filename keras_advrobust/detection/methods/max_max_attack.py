"""Det-AdvProp's attack: one candidate for each loss, and the strongest wins."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_advrobust.attacks.base import check_epsilon
from keras_advrobust.attacks.signed_gradient import (
    LEVEL,
    count_lost,
    report_lost,
    run_pgd,
    signed_step,
)
from keras_advrobust.backbones.normalization import image_mask
from keras_advrobust.detection.anchors import BACKGROUND
from keras_advrobust.errors import UserError
from keras_advrobust.layers import norm_mode
from keras_advrobust.layers.split_batch_norm import is_synchronized
from keras_advrobust.utils.runtime import after, as_one_graph
from keras_advrobust.utils.validation import require_count

ADVERSARIAL = "adversarial"
"""The name of the auxiliary BatchNorm branch."""

PerImageLosses = Callable[[Any, Any], tuple[tf.Tensor, tf.Tensor]]
"""Maps a detector's outputs and the targets to each image's class loss [B] and box loss [B]."""

_LOSSES: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "class": lambda class_loss, _: class_loss,
    "box": lambda _, box_loss: box_loss,
    "total": tf.add,
}


class MaxMaxResult(NamedTuple):
    images: tf.Tensor  # [B, H, W, 3] in [0, 1]
    winners: tf.Tensor  # int32 [B]: an index into the attack's `losses`
    loss_before: tf.Tensor  # [B]: the clean images' detection loss through the attack's branch
    loss_after: tf.Tensor | None  # [B]: the winners', if there was a choice to make


@dataclasses.dataclass(frozen=True)
class MaxMaxAttack:
    """Makes adversarial images through a BatchNorm branch, and changes no weight or statistic.

    Args:
        epsilon: The largest change to a pixel, in 8-bit levels.
        targeted: Step towards random labels, not away from the true ones.
        object_anchors_only: A targeted attack leaves background anchors their true label.
        losses: Any of "class", "box" and "total". With one there is no choice to make.
        steps: For each candidate. Each is `epsilon / steps` long.
        branch: "main" gives ordinary adversarial training, with a single BatchNorm.
        batch_statistics: Normalise as the training pass will. Through the moving statistics
            the attack is much weaker.
    """

    epsilon: float = 1.0
    targeted: bool = False
    object_anchors_only: bool = False
    losses: Sequence[str] = ("class", "box")
    steps: int = 1
    branch: str = ADVERSARIAL
    batch_statistics: bool = True

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon)
        require_count("MaxMaxAttack.steps", self.steps)
        if not self.losses or not set(self.losses) <= set(_LOSSES):
            raise UserError(f"MaxMaxAttack.losses lists some of {[*_LOSSES]}, not {self.losses!r}.")
        if self.object_anchors_only and not self.targeted:
            raise UserError("MaxMaxAttack.object_anchors_only needs a targeted attack.")

    def __call__(
        self,
        network: keras.Model,
        loss: PerImageLosses,
        images: tf.Tensor,
        targets: Any,
        seeds: tf.Tensor,
        loss_scale: float | tf.Tensor = 1.0,
    ) -> MaxMaxResult:
        """Attacks images [B, H, W, 3] in [0, 1]. For `seeds` [B, 2], see `layers.draws`."""
        scale = -loss_scale if self.targeted else loss_scale
        tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with tape:
            tape.watch(images)
            outputs = self._forward(network, images)
            aim, true_losses = targets, loss(outputs, targets)
            aimed_losses = true_losses
            if self.targeted:
                aim = self._wrong_targets(loss, outputs, targets, seeds)
                aimed_losses = loss(outputs, aim)
            objectives = [scale * _LOSSES[name](*aimed_losses) for name in self.losses]
        gradients: list[tf.Tensor] = []
        for objective in objectives:
            start = after(gradients, tf.ones_like(objective))
            gradients.append(tape.gradient(objective, images, start))
            report_lost(count_lost(objective, gradients[-1] + _ignored_pixels(network, images)))
        del tape  # frees the activations when run eagerly

        def finish(name: str, gradient: tf.Tensor) -> tf.Tensor:
            radius = self.epsilon * LEVEL
            first = signed_step(images, gradient, radius / self.steps, images, radius)
            if self.steps == 1:
                return first
            return run_pgd(
                lambda x: scale * _LOSSES[name](*loss(self._forward(network, x), aim)),
                images,
                first,
                radius=radius,
                step_size=radius / self.steps,
                steps=self.steps - 1,
                unrolled=is_synchronized(network),
            )

        score_of: Callable = functools.partial(self.score, network, loss, targets=targets)
        if not (is_synchronized(network) or tf.executing_eagerly()):
            score_of = as_one_graph(score_of)
        best, best_score = finish(self.losses[0], after(gradients, gradients[0])), None
        winners = tf.zeros_like(objectives[0], tf.int32)
        for index, name in enumerate(self.losses[1:], start=1):
            if best_score is None:
                best_score = score_of(best)
            candidate = finish(name, after(best_score, gradients[index]))
            score = score_of(candidate)
            wins = score > best_score
            best = tf.where(wins[:, None, None, None], candidate, best)
            winners, best_score = tf.where(wins, index, winners), tf.maximum(score, best_score)
        return MaxMaxResult(best, winners, tf.add_n(true_losses), best_score)

    def score(
        self, network: keras.Model, loss: PerImageLosses, images: tf.Tensor, targets: Any
    ) -> tf.Tensor:
        """Each image's detection loss [B] on the true labels, through the attack's branch."""
        return tf.add_n(loss(self._forward(network, images), targets))

    def _forward(self, network: keras.Model, images: tf.Tensor) -> Any:
        statistics = self.batch_statistics
        with norm_mode(self.branch, batch_statistics=statistics, update_statistics=False):
            return network(images, training=False)

    def _wrong_targets(self, loss: Any, outputs: Any, targets: Any, seeds: tf.Tensor) -> Any:
        if not hasattr(loss, "random_targets"):
            raise UserError("A targeted attack needs a loss with `random_targets(outputs, seeds)`.")
        wrong = loss.random_targets(outputs, seeds)
        if self.object_anchors_only:
            is_object = targets["classes"] != BACKGROUND
            wrong["classes"] = tf.where(is_object, wrong["classes"], BACKGROUND)
        return wrong


def _ignored_pixels(network: keras.Model, images: tf.Tensor) -> tf.Tensor | float:
    """1 where the gradient is 0 by design, and so not lost."""
    if not getattr(network, "standardize", False):
        return 0.0
    return 1 - image_mask(images, network.padding_color)

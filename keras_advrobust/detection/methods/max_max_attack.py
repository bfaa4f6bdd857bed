"""Det-AdvProp's attack: it makes one candidate for each loss, and keeps the strongest."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_advrobust.attacks.base import check_epsilon
from keras_advrobust.attacks.signed_gradient import (
    EPSILON_UNIT,
    count_lost_gradients,
    record_lost_gradients,
    run_pgd,
    signed_step,
)
from keras_advrobust.backbones.normalization import image_mask
from keras_advrobust.detection.anchors import BACKGROUND
from keras_advrobust.errors import UserError
from keras_advrobust.layers import norm_mode
from keras_advrobust.layers.split_batch_norm import is_synchronized
from keras_advrobust.utils.private_api import noinline_function
from keras_advrobust.utils.runtime import with_dependencies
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
    loss_after: tf.Tensor | None  # [B]: the same loss of `images`, or None with only one candidate


@dataclasses.dataclass(frozen=True)
class MaxMaxAttack:
    """Makes adversarial images through a BatchNorm branch, and changes no weight or statistic.

    Args:
        epsilon: The largest change to a pixel value, in units of 1/255.
        targeted: Step towards random labels, instead of away from the true ones.
        object_anchors_only: In a targeted attack, background anchors keep their true label.
        losses: Any of "class", "box" and "total". Each gives one candidate, and for each image the
            candidate with the highest total loss is kept.
        steps: The number of steps for each candidate, each of size `epsilon / steps`.
        branch: The BatchNorm branch. "main" gives ordinary adversarial training.
        batch_statistics: Normalise by batch statistics, as the training pass will. With the moving
            statistics the attack is much weaker.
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
            raise UserError(f"MaxMaxAttack.losses takes some of {[*_LOSSES]}, not {self.losses!r}.")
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
        """Attacks images [B, H, W, 3] in [0, 1]. For `seeds` [B, 2], see `layers.rng`."""
        scale = -loss_scale if self.targeted else loss_scale
        tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with tape:
            tape.watch(images)
            outputs = self._forward(network, images)
            attack_targets, true_losses = targets, loss(outputs, targets)
            attack_losses = true_losses
            if self.targeted:
                attack_targets = self._random_targets(loss, outputs, targets, seeds)
                attack_losses = loss(outputs, attack_targets)
            objectives = [scale * _LOSSES[name](*attack_losses) for name in self.losses]
        gradients: list[tf.Tensor] = []
        for objective in objectives:
            start = with_dependencies(gradients, tf.ones_like(objective))
            gradients.append(tape.gradient(objective, images, start))
            counted = gradients[-1] + _padding_mask(network, images)
            record_lost_gradients(count_lost_gradients(objective, counted))
        del tape  # frees the activations when run eagerly

        def make_candidate(name: str, gradient: tf.Tensor) -> tf.Tensor:
            eps = self.epsilon * EPSILON_UNIT
            first = signed_step(images, gradient, eps / self.steps, images, eps)
            if self.steps == 1:
                return first
            return run_pgd(
                lambda x: scale * _LOSSES[name](*loss(self._forward(network, x), attack_targets)),
                images,
                first,
                radius=eps,
                step_size=eps / self.steps,
                steps=self.steps - 1,
                unrolled=is_synchronized(network),
            )

        score_of: Callable = functools.partial(self.score, network, loss, targets=targets)
        if not (is_synchronized(network) or tf.executing_eagerly()):
            # Each inlined copy of a forward pass would cost 100 MB and seconds of tracing.
            score_of = noinline_function(score_of)
        best = make_candidate(self.losses[0], with_dependencies(gradients, gradients[0]))
        winners, best_score = tf.zeros_like(objectives[0], tf.int32), None
        for index, name in enumerate(self.losses[1:], start=1):
            if best_score is None:
                best_score = score_of(best)
            candidate = make_candidate(name, with_dependencies(best_score, gradients[index]))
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

    def _random_targets(self, loss: Any, outputs: Any, targets: Any, seeds: tf.Tensor) -> Any:
        if not hasattr(loss, "random_targets"):
            raise UserError("A targeted attack needs a loss with `random_targets(outputs, seeds)`.")
        random = loss.random_targets(outputs, seeds)
        if self.object_anchors_only:
            is_object = targets["classes"] != BACKGROUND
            random["classes"] = tf.where(is_object, random["classes"], BACKGROUND)
        return random


def _padding_mask(network: keras.Model, images: tf.Tensor) -> tf.Tensor | float:
    """1 on padding that the network ignores, whose zero gradient must not count as lost."""
    if not getattr(network, "standardize", False):
        return 0.0
    return 1 - image_mask(images, network.padding_color)

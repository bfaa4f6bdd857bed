"""Det-AdvProp's attack: one step on the class loss, one on the box loss, and the stronger wins."""

import contextlib
import dataclasses
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_advrobust.attacks.signed_gradient import LEVEL, signed_step
from keras_advrobust.detection.losses import DetectionLoss
from keras_advrobust.detection.targets import Targets
from keras_advrobust.errors import UserError
from keras_advrobust.layers import norm_mode
from keras_advrobust.layers.ordering import after

ADVERSARIAL = "adversarial"
"""The name of the auxiliary BatchNorm branch."""


class AttackResult(NamedTuple):
    images: tf.Tensor  # [B, H, W, 3] in [0, 1]
    class_wins: tf.Tensor  # bool [B]
    loss_before: tf.Tensor  # [B]: the clean images' detection loss through the auxiliary branch
    loss_after: tf.Tensor  # [B]: the winners'


@dataclasses.dataclass(frozen=True)
class MaxMaxAttack:
    """Makes adversarial images through the auxiliary branch, and changes no weight or statistic.

    Args:
        epsilon: The largest change to a pixel, in 8-bit levels.
        targeted: Step towards random labels for all anchors, not away from the true ones.
        batch_statistics: Normalise as the training pass will. Through the moving statistics
            the attack is much weaker.
    """

    epsilon: float = 1.0
    targeted: bool = False
    batch_statistics: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon <= 255:
            raise UserError(f"epsilon is in 8-bit levels, from 0 to 255, not {self.epsilon}.")

    def __call__(
        self,
        network: keras.Model,
        loss: DetectionLoss,
        images: tf.Tensor,
        targets: Targets,
        seed: tf.Tensor,
    ) -> AttackResult:
        """Attacks images [B, H, W, 3] in [0, 1]. `seed` is a stateless seed, of shape [2]."""
        tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with tape, self._mode():
            tape.watch(images)
            outputs = network(images, training=False)
            objectives = true_losses = loss(outputs, targets)
            if self.targeted:
                class_loss, box_loss = loss(outputs, loss.random_targets(outputs, seed))
                objectives = -class_loss, -box_loss
        class_gradient = tape.gradient(objectives[0], images)
        box_gradient = tape.gradient(
            objectives[1], images, after(class_gradient, tf.ones_like(objectives[1]))
        )
        del tape  # frees the activations when run eagerly

        for_class = self.step(images, after(box_gradient, class_gradient))
        class_score = self.score(network, loss, for_class, targets)
        for_box = self.step(images, after(class_score, box_gradient))
        box_score = self.score(network, loss, for_box, targets)
        class_wins = class_score >= box_score
        return AttackResult(
            images=tf.where(class_wins[:, None, None, None], for_class, for_box),
            class_wins=class_wins,
            loss_before=tf.add_n(true_losses),
            loss_after=tf.maximum(class_score, box_score),
        )

    def step(self, images: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
        """Moves every pixel by epsilon along the sign of `direction`."""
        radius = self.epsilon * LEVEL
        return signed_step(images, direction, radius, images, radius)

    def score(
        self, network: keras.Model, loss: DetectionLoss, images: tf.Tensor, targets: Targets
    ) -> tf.Tensor:
        """Each image's detection loss [B] on the true labels, through the auxiliary branch."""
        with self._mode():
            return tf.add_n(loss(network(images, training=False), targets))

    def _mode(self) -> contextlib.AbstractContextManager[None]:
        return norm_mode(
            ADVERSARIAL, batch_statistics=self.batch_statistics, update_statistics=False
        )

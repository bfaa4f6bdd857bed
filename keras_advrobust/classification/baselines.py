"""The two stages that come before CAP: clean training, and one-step adversarial training."""

from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.attacks.ascent import ascend
from keras_advrobust.attacks.signed_gradient import LEVEL, project
from keras_advrobust.classification.distances import cross_entropy
from keras_advrobust.classification.training_method import Samples, TrainingMethod
from keras_advrobust.layers import draws


class CleanTraining(TrainingMethod):
    """Cross-entropy on the images as they are."""

    def sample_losses(self, samples: Samples, tape: tf.GradientTape) -> tuple[tf.Tensor, tf.Tensor]:
        logits = self(samples.images, training=True)
        return cross_entropy(samples.targets, logits), logits


class FastAdversarialTraining(CleanTraining):
    """FAST (Wong, Rice and Kolter, 2020): cross-entropy after one signed step from a random start.

    The metrics are those of the attacked images.

    Args:
        network: As for `TrainingMethod`.
        epsilon: The budget, in 8-bit levels.
        relative_step_size: The attack's step, as a multiple of the current budget.
        epsilon_ramp_steps: The budget rises evenly to `epsilon` over this many training steps.
    """

    def __init__(
        self,
        network: keras.Model,
        *,
        epsilon: float = 8.0,
        relative_step_size: float = 1.25,
        epsilon_ramp_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        self.epsilon = epsilon
        self.relative_step_size = relative_step_size
        self.epsilon_ramp_steps = epsilon_ramp_steps

    def sample_losses(self, samples: Samples, tape: tf.GradientTape) -> tuple[tf.Tensor, tf.Tensor]:
        with tape.stop_recording():
            adversarial = self.attack(samples)
        return super().sample_losses(samples._replace(images=adversarial), tape)

    def attack(self, samples: Samples) -> tf.Tensor:
        images, targets, seeds = samples
        radius = self.epsilon * LEVEL * self.ramp(self.epsilon_ramp_steps)
        offset = radius * (2 * draws.uniform(seeds, keras.ops.shape(images)[1:]) - 1)
        return ascend(
            lambda candidates: cross_entropy(targets, self.attack_logits(candidates)),
            images,
            project(images + offset, images, radius),
            radius=radius,
            step_size=self.relative_step_size * radius,
            steps=1,
        )

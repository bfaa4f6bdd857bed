"""The methods that minimise one cross-entropy: clean training, FAST, AT and AVmixup."""

from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.attacks.base import check_epsilon
from keras_advrobust.attacks.signed_gradient import EPSILON_UNIT, run_pgd
from keras_advrobust.classification.methods.base import (
    MultiStepMethod,
    Samples,
    TrainingMethod,
    uniform_start,
)
from keras_advrobust.classification.methods.losses import cross_entropy
from keras_advrobust.layers import rng


class CleanTraining(TrainingMethod):
    """Cross-entropy on clean images. It takes the arguments of `TrainingMethod`."""

    title = "plain"

    def sample_losses(self, samples: Samples, tape: tf.GradientTape) -> tuple[tf.Tensor, tf.Tensor]:
        logits = self(samples.images, training=True)
        return cross_entropy(samples.targets, logits), logits


class FastAdversarialTraining(CleanTraining):
    """FAST (Wong, Rice and Kolter, 2020): cross-entropy after one FGSM step from a random start.

    The metrics are those of the adversarial images.

    Args:
        network: A built classifier, which is trained in place.
        epsilon: The largest change to a pixel value, in units of 1/255.
        relative_step_size: The attack's step size, as a multiple of the current epsilon.
        epsilon_ramp_steps: Epsilon rises linearly to `epsilon` over this many training steps.
        **kwargs: The arguments of `TrainingMethod`.
    """

    title = "FAST"
    run_arguments = ("epsilon",)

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
        check_epsilon(epsilon)
        self.epsilon = epsilon
        self.relative_step_size = relative_step_size
        self.epsilon_ramp_steps = epsilon_ramp_steps

    def sample_losses(self, samples: Samples, tape: tf.GradientTape) -> tuple[tf.Tensor, tf.Tensor]:
        with tape.stop_recording():
            adversarial = self.attack(samples)
        return super().sample_losses(samples._replace(images=adversarial), tape)

    def attack(self, samples: Samples) -> tf.Tensor:
        eps = self.epsilon * EPSILON_UNIT * self.ramp(self.epsilon_ramp_steps)
        return run_pgd(
            lambda candidates: cross_entropy(samples.targets, self.attack_logits(candidates)),
            samples.images,
            uniform_start(samples, eps),
            radius=eps,
            step_size=self.relative_step_size * eps,
            steps=1,
        )


class AdversarialTraining(MultiStepMethod):
    """AT (Madry et al., 2018): cross-entropy after PGD, with the arguments of `MultiStepMethod`.

    The metrics are those of the adversarial images.
    """

    title = "AT"

    def sample_losses(self, samples: Samples, tape: tf.GradientTape) -> tuple[tf.Tensor, tf.Tensor]:
        with tape.stop_recording():
            images, targets = self.training_batch(samples)
        logits = self(images, training=True)
        return cross_entropy(targets, logits), logits

    def training_batch(self, samples: Samples) -> tuple[tf.Tensor, tf.Tensor]:
        return self.attack(samples), samples.targets

    def attack(self, samples: Samples) -> tf.Tensor:
        return self.pgd_attack(
            lambda candidates: cross_entropy(samples.targets, self.attack_logits(candidates)),
            samples.images,
            uniform_start(samples, self.eps),
        )


class AVmixup(AdversarialTraining):
    """AVmixup (Lee, Lee and Yoon, 2020): mixup between an image x and its adversarial vertex.

    The metrics are those of the mixed images.

    Args:
        network: A built classifier, which is trained in place.
        vertex_scale: The vertex is x + vertex_scale · δ, where δ is the PGD perturbation.
        clean_confidence: The true class's probability in the label of x.
        vertex_confidence: Its probability in the label of the vertex. None means 1 / classes.
        **kwargs: The arguments of `MultiStepMethod`.
    """

    title = "AVmixup"

    def __init__(
        self,
        network: keras.Model,
        *,
        vertex_scale: float = 2.0,
        clean_confidence: float = 1.0,
        vertex_confidence: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        self.vertex_scale, self.clean_confidence = vertex_scale, clean_confidence
        uniform = 1 / self.num_classes
        self.vertex_confidence = uniform if vertex_confidence is None else vertex_confidence

    def training_batch(self, samples: Samples) -> tuple[tf.Tensor, tf.Tensor]:
        images, targets = samples.images, samples.targets
        vertex = images + self.vertex_scale * (self.attack(samples) - images)
        vertex = tf.clip_by_value(vertex, 0.0, 1.0)
        weight = rng.uniform(rng.fold_in(samples.seeds, 1), [1])
        confidence = weight * self.clean_confidence + (1 - weight) * self.vertex_confidence
        others = (1 - targets) / (self.num_classes - 1)
        mixed = vertex + weight[:, :, None, None] * (images - vertex)
        return mixed, confidence * targets + (1 - confidence) * others

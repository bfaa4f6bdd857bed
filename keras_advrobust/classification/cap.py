"""Contour Attention Preserving training (Xiang et al., 2023)."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.attacks.ascent import ascend
from keras_advrobust.attacks.signed_gradient import LEVEL
from keras_advrobust.classification.distances import (
    cross_entropy,
    kl_between,
    squared_error,
    squared_error_between,
)
from keras_advrobust.classification.guided_filter import self_guided_filter
from keras_advrobust.classification.training_method import Samples, TrainingMethod, global_size
from keras_advrobust.classification.weight_noise import restored, weight_noise
from keras_advrobust.errors import UserError
from keras_advrobust.layers import draws
from keras_advrobust.layers.split_batch_norm import is_synchronized
from keras_advrobust.step import Gradients, Logs

# The gradient of a distance from the clean prediction is 0 at the clean image itself.
START_DEVIATION = 0.001

_TO_LABEL = {"kl": cross_entropy, "se": squared_error}
_TO_CLEAN = {"kl": kl_between, "se": squared_error_between}


class CAP(TrainingMethod):
    """Adversarial training under noise on the attention kernels. The defaults are the paper's.

    The reported accuracy and top class share are those of the clean images.

    Args:
        network: As for `TrainingMethod`. For the noise it needs `attention_kernels`.
        epsilon: The attack's budget, in 8-bit levels.
        step_size: The attack's step, in 8-bit levels.
        attack_steps: How many steps the attack takes.
        attack_ramp_steps: Their number rises evenly from 1 over this many training steps.
        inner_distance: What the attack raises: "kl" or "se" from the clean prediction, or "ce"
            from the label.
        outer_distance: What training lowers: "se", or "kl" for the loss of TRADES.
        beta: Weight of the distance between the attacked and the clean prediction.
        use_filter: Whether the filtered image softens the label and enters the surrogate loss.
        filter_radius: 2 makes windows of 5×5.
        filter_temperature: The variance, on the [0, 1] scale, that tells texture from contour.
        label_softening: The share of the label that is the filtered image's prediction.
        use_noise: Whether the attention kernels are perturbed.
        gamma: The noise's norm as a share of its kernel's.
        surrogate_beta: Weight of the surrogate loss's KL term. None means `beta`.
        noise_warmup_steps: How many training steps go without noise.
    """

    def __init__(
        self,
        network: keras.Model,
        *,
        epsilon: float = 8.0,
        step_size: float = 2.0,
        attack_steps: int = 10,
        attack_ramp_steps: int = 0,
        inner_distance: str = "kl",
        outer_distance: str = "se",
        beta: float = 3.0,
        use_filter: bool = True,
        filter_radius: int = 2,
        filter_temperature: float = 0.003,
        label_softening: float = 0.03,
        use_noise: bool = True,
        gamma: float = 1e-4,
        surrogate_beta: float | None = None,
        noise_warmup_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        _check_choice("inner_distance", inner_distance, [*_TO_CLEAN, "ce"])
        _check_choice("outer_distance", outer_distance, _TO_LABEL)
        self.epsilon, self.step_size = epsilon, step_size
        self.attack_steps, self.attack_ramp_steps = attack_steps, attack_ramp_steps
        self.inner_distance, self.outer_distance, self.beta = inner_distance, outer_distance, beta
        self.use_filter, self.label_softening = use_filter, label_softening
        self.filter_radius, self.filter_temperature = filter_radius, filter_temperature
        self.use_noise, self.gamma, self.noise_warmup_steps = use_noise, gamma, noise_warmup_steps
        self.surrogate_beta = beta if surrogate_beta is None else surrogate_beta
        if use_noise and not self.noisy_kernels:
            raise UserError(
                f"{network.name} has no attention_kernels to put CAP's noise on. "
                "Use DeiT or Visformer, or set use_noise=False."
            )

    @property
    def noisy_kernels(self) -> list[keras.Variable]:
        kernels = getattr(self.network, "attention_kernels", [])
        return [kernel for kernel in kernels if kernel.trainable]

    def perturbed_weights(self, samples: Samples) -> contextlib.AbstractContextManager[None]:
        if not self.use_noise:
            return contextlib.nullcontext()
        size = global_size(samples.images)
        directions, _ = self.sum_over_batch(self._surrogate_gradients, samples, size)
        return weight_noise(self.noisy_kernels, directions, self.gamma)

    def surrogate_losses(self, images: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """The losses [B] that the noise raises (the paper's equation 3)."""
        logits = self(images, training=True)
        losses = cross_entropy(targets, logits)
        if not self.use_filter:
            return losses
        return losses - self.surrogate_beta * kl_between(logits, self._filtered_logits(images))

    def sample_losses(self, samples: Samples, tape: tf.GradientTape) -> tuple[tf.Tensor, tf.Tensor]:
        images, targets, _ = samples
        # Without moving statistics or dropout, training and inference are the same function.
        shared = None if self.network.non_trainable_variables else self(images, training=True)
        with tape.stop_recording():
            adversarial = self.attack(samples, shared)
            soft_targets = self._soften(images, targets)
        clean = self(images, training=True) if shared is None else shared
        attacked = self(adversarial, training=True)
        to_label = _TO_LABEL[self.outer_distance](soft_targets, clean)
        return to_label + self.beta * _TO_CLEAN[self.outer_distance](clean, attacked), clean

    def attack(self, samples: Samples, clean_logits: tf.Tensor | None = None) -> tf.Tensor:
        """Raises the inner distance in inference mode. Giving `clean_logits` saves a pass."""
        images, targets, seeds = samples
        distance: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
        if self.inner_distance == "ce":
            distance, reference = cross_entropy, targets
        else:
            distance = _TO_CLEAN[self.inner_distance]
            reference = self(images, training=False) if clean_logits is None else clean_logits
        offset = START_DEVIATION * draws.normal(seeds, keras.ops.shape(images)[1:])
        return ascend(
            lambda candidates: distance(reference, self.attack_logits(candidates)),
            images,
            images + offset,
            radius=self.epsilon * LEVEL,
            step_size=self.step_size * LEVEL,
            steps=self._current_attack_steps(),
        )

    def _current_attack_steps(self) -> int | tf.Tensor:
        if not self.attack_ramp_steps:
            return self.attack_steps
        added = (self.attack_steps - 1) * self.steps_taken() // self.attack_ramp_steps
        return tf.minimum(1 + added, self.attack_steps)

    def _filtered_logits(self, images: tf.Tensor) -> tf.Tensor:
        filtered = self_guided_filter(images, self.filter_radius, self.filter_temperature)
        return self(filtered, training=True)

    def _soften(self, images: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        if not self.use_filter:
            return targets
        predicted = tf.nn.softmax(self._filtered_logits(images))
        return targets + self.label_softening * (predicted - targets)

    def _surrogate_gradients(self, samples: Samples, size: tf.Tensor) -> tuple[Gradients, Logs]:
        """For the noisy kernels, or zeros during the warm-up."""
        kernels = [kernel.value for kernel in self.noisy_kernels]

        def gradients() -> Gradients:
            with restored(self.network.non_trainable_variables):
                with tf.GradientTape(watch_accessed_variables=False) as tape:
                    tape.watch(kernels)
                    losses = self.surrogate_losses(samples.images, samples.targets)
                    loss = tf.reduce_sum(losses) * (self.loss_scale() / size)
                return tape.gradient(loss, kernels)

        if not self.noise_warmup_steps:
            return gradients(), {}
        is_due = self.steps_taken() >= self.noise_warmup_steps
        if is_synchronized(self.network):
            return [tf.where(is_due, gradient, 0.0) for gradient in gradients()], {}
        return tf.cond(is_due, gradients, lambda: [tf.zeros(k.shape) for k in kernels]), {}


def _check_choice(setting: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"CAP's {setting} is {value!r}. Set it to one of {', '.join(choices)}.")

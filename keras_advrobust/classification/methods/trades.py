"""TRADES, and the methods that change only its distances or its attack: SCORE and FAT."""

from collections.abc import Callable, Collection
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.attacks.losses import is_fooled
from keras_advrobust.classification.methods.base import MultiStepMethod, Samples, uniform_start
from keras_advrobust.classification.methods.losses import (
    cross_entropy,
    kl_between,
    squared_error,
    squared_error_between,
)
from keras_advrobust.errors import UserError
from keras_advrobust.layers import rng
from keras_advrobust.utils.validation import require_count

# The gradient of a distance from the clean prediction is 0 at the clean image itself.
START_DEVIATION = 0.001
# 16 bits often round that start's effect away. The attack then leaves nudged logits instead.
_TIE_NUDGE = 0.01

_TO_LABEL = {"kl": cross_entropy, "se": squared_error}
_TO_CLEAN = {"kl": kl_between, "se": squared_error_between}

Distance = Callable[[tf.Tensor], tf.Tensor]
"""Maps the logits [B, classes] of candidate images to what the attack raises, [B]."""


class TRADES(MultiStepMethod):
    """TRADES (Zhang et al., 2019): a clean loss, and a distance from clean to attacked predictions.

    The reported accuracy and top class share are those of the clean images.

    Args:
        network: As for `MultiStepMethod`, whose other arguments it takes too.
        beta: Weight of that distance.
        inner_distance: What the attack raises: "kl" or "se" from the clean prediction, or "ce"
            from the label.
        outer_distance: What training lowers: "kl" for cross-entropy and KL, or "se" for two
            squared errors.
    """

    title = "TRADES"

    def __init__(
        self,
        network: keras.Model,
        *,
        beta: float = 6.0,
        inner_distance: str = "kl",
        outer_distance: str = "kl",
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        self._check_choice("inner_distance", inner_distance, [*_TO_CLEAN, "ce"])
        self._check_choice("outer_distance", outer_distance, _TO_LABEL)
        self.beta, self.inner_distance, self.outer_distance = beta, inner_distance, outer_distance

    def sample_losses(self, samples: Samples, tape: tf.GradientTape) -> tuple[tf.Tensor, tf.Tensor]:
        # Without moving statistics or dropout, training and inference are the same function.
        is_shared = not self.network.non_trainable_variables
        shared = self(samples.images, training=True) if is_shared else None
        with tape.stop_recording():
            adversarial = self.attack(samples, shared)
            targets = self.training_targets(samples)
        clean = shared if is_shared else self(samples.images, training=True)
        return self.outer_losses(samples._replace(targets=targets), clean, adversarial), clean

    def training_targets(self, samples: Samples) -> tf.Tensor:
        return samples.targets

    def outer_losses(self, samples: Samples, clean: tf.Tensor, adversarial: tf.Tensor) -> tf.Tensor:
        """The losses [B], given the `clean` logits and the `adversarial` images."""
        to_clean = _TO_CLEAN[self.outer_distance](clean, self(adversarial, training=True))
        return _TO_LABEL[self.outer_distance](samples.targets, clean) + self.beta * to_clean

    def attack(self, samples: Samples, clean_logits: tf.Tensor | None = None) -> tf.Tensor:
        """Raises the inner distance in inference mode. Giving `clean_logits` saves a pass."""
        if self.inner_distance == "ce":
            return self.raise_distance(samples, lambda z: cross_entropy(samples.targets, z))
        clean = self(samples.images, training=False) if clean_logits is None else clean_logits
        nudge = _TIE_NUDGE * rng.normal(rng.fold_in(samples.seeds, 1), [self.num_classes])

        def distance(logits: tf.Tensor) -> tf.Tensor:
            change = logits - clean
            is_tied = tf.reduce_all(change == change[:, :1], -1, keepdims=True)
            return _TO_CLEAN[self.inner_distance](tf.where(is_tied, clean + nudge, clean), logits)

        return self.raise_distance(samples, distance)

    def raise_distance(self, samples: Samples, distance: Distance) -> tf.Tensor:
        return self.pgd_attack(
            lambda candidates: distance(self.attack_logits(candidates)),
            samples.images,
            self.attack_start(samples),
        )

    def attack_start(self, samples: Samples) -> tf.Tensor:
        shape = keras.ops.shape(samples.images)[1:]
        return samples.images + START_DEVIATION * rng.normal(samples.seeds, shape)

    def _check_choice(self, setting: str, value: str, choices: Collection[str]) -> None:
        if value not in choices:
            raise UserError(
                f"{self.title}'s {setting} is {value!r}. Set it to one of {', '.join(choices)}."
            )


class SCORE(TRADES):
    """SCORE (Pang et al., 2022): TRADES with squared errors throughout, from a uniform start.

    Its arguments are those of `TRADES`.
    """

    title = "SCORE"

    def __init__(
        self, network: keras.Model, *, beta: float = 4.0, inner_distance: str = "se", **kwargs: Any
    ) -> None:
        super().__init__(
            network, beta=beta, inner_distance=inner_distance, outer_distance="se", **kwargs
        )

    def attack_start(self, samples: Samples) -> tf.Tensor:
        return uniform_start(samples, self.radius)


class FAT(TRADES):
    """FAT for TRADES (Zhang et al., 2020): the attack leaves an image soon after it is misread.

    Args:
        network: As for `TRADES`, whose other arguments it takes too.
        tau: How many more steps a misclassified image takes.
        tau_ramp_steps: That number rises evenly from 0 over this many training steps.
    """

    title = "FAT"
    run_arguments = (*TRADES.run_arguments, "tau_ramp_steps")

    def __init__(
        self,
        network: keras.Model,
        *,
        beta: float = 6.0,
        inner_distance: str = "kl",
        tau: int = 3,
        tau_ramp_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, beta=beta, inner_distance=inner_distance, **kwargs)
        require_count("FAT.tau", tau, least=0)
        self.tau, self.tau_ramp_steps = tau, tau_ramp_steps

    def raise_distance(self, samples: Samples, distance: Distance) -> tf.Tensor:
        labels = samples.labels

        def objective(candidates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            logits = self.attack_logits(candidates)
            return distance(logits), is_fooled(logits, labels)

        tau = tf.cast(self.tau * self.ramp(self.tau_ramp_steps), tf.int32)
        start = self.attack_start(samples)
        return self.pgd_attack(objective, samples.images, start, steps_past_success=tau)

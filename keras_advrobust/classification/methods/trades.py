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

# The attack starts from noise, because a distance's gradient is 0 at the clean image itself.
_START_STD = 0.001
# Mixed precision often rounds that noise away. Noise on the clean logits then breaks the tie.
_TIE_NOISE_STD = 0.01

_LABEL_LOSSES = {"kl": cross_entropy, "se": squared_error}
_ROBUST_LOSSES = {"kl": kl_between, "se": squared_error_between}

Distance = Callable[[tf.Tensor], tf.Tensor]
"""Maps the logits [B, classes] of candidates to the distances [B] that the attack maximises."""


class TRADES(MultiStepMethod):
    """TRADES (Zhang et al., 2019): minimises CE(y, p(x)) + beta · KL(p(x) ‖ p(x_adv)).

    The metrics are those of the clean images.

    Args:
        network: A built classifier, which is trained in place.
        beta: The weight of the robust term.
        inner_distance: What the attack maximises: "kl" or "se" (squared error) from the clean
            prediction, or "ce" (cross-entropy) from the label.
        outer_distance: "kl" for the loss above, or "se" for squared errors in both terms.
        **kwargs: The arguments of `MultiStepMethod`.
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
        self._check_choice("inner_distance", inner_distance, [*_ROBUST_LOSSES, "ce"])
        self._check_choice("outer_distance", outer_distance, _LABEL_LOSSES)
        self.beta, self.inner_distance, self.outer_distance = beta, inner_distance, outer_distance

    def sample_losses(self, samples: Samples, tape: tf.GradientTape) -> tuple[tf.Tensor, tf.Tensor]:
        # Without BatchNorm or dropout, one clean pass serves both the attack and the loss.
        can_reuse = not self.network.non_trainable_variables
        reused = self(samples.images, training=True) if can_reuse else None
        with tape.stop_recording():
            adversarial = self.attack(samples, reused)
            targets = self.training_targets(samples)
        clean = reused if can_reuse else self(samples.images, training=True)
        return self.outer_losses(samples._replace(targets=targets), clean, adversarial), clean

    def training_targets(self, samples: Samples) -> tf.Tensor:
        return samples.targets

    def outer_losses(self, samples: Samples, clean: tf.Tensor, adversarial: tf.Tensor) -> tf.Tensor:
        """Returns the training losses [B], from `clean` logits and `adversarial` images."""
        robust_loss = _ROBUST_LOSSES[self.outer_distance](clean, self(adversarial, training=True))
        return _LABEL_LOSSES[self.outer_distance](samples.targets, clean) + self.beta * robust_loss

    def attack(self, samples: Samples, clean_logits: tf.Tensor | None = None) -> tf.Tensor:
        """Maximises the inner distance in inference mode. Giving `clean_logits` saves a pass."""
        if self.inner_distance == "ce":
            return self.maximize_distance(samples, lambda z: cross_entropy(samples.targets, z))
        clean = self(samples.images, training=False) if clean_logits is None else clean_logits
        noise = _TIE_NOISE_STD * rng.normal(rng.fold_in(samples.seeds, 1), [self.num_classes])

        def distance(logits: tf.Tensor) -> tf.Tensor:
            change = logits - clean
            is_tied = tf.reduce_all(change == change[:, :1], -1, keepdims=True)
            reference = tf.where(is_tied, clean + noise, clean)
            return _ROBUST_LOSSES[self.inner_distance](reference, logits)

        return self.maximize_distance(samples, distance)

    def maximize_distance(self, samples: Samples, distance: Distance) -> tf.Tensor:
        return self.pgd_attack(
            lambda candidates: distance(self.attack_logits(candidates)),
            samples.images,
            self.attack_start(samples),
        )

    def attack_start(self, samples: Samples) -> tf.Tensor:
        shape = keras.ops.shape(samples.images)[1:]
        return samples.images + _START_STD * rng.normal(samples.seeds, shape)

    def _check_choice(self, setting: str, value: str, choices: Collection[str]) -> None:
        if value not in choices:
            raise UserError(
                f"{self.title}'s `{setting}` is {value!r}. Set it to one of {', '.join(choices)}."
            )


class SCORE(TRADES):
    """SCORE (Pang et al., 2022): TRADES with squared errors throughout, from a uniform start.

    Args:
        network: A built classifier, which is trained in place.
        beta: The weight of the robust term.
        inner_distance: What the attack maximises, as for `TRADES`.
        **kwargs: The arguments of `MultiStepMethod`.
    """

    title = "SCORE"

    def __init__(
        self, network: keras.Model, *, beta: float = 4.0, inner_distance: str = "se", **kwargs: Any
    ) -> None:
        super().__init__(
            network, beta=beta, inner_distance=inner_distance, outer_distance="se", **kwargs
        )

    def attack_start(self, samples: Samples) -> tf.Tensor:
        return uniform_start(samples, self.eps)


class FAT(TRADES):
    """Friendly adversarial training (Zhang et al., 2020): TRADES with an early-stopped attack.

    Args:
        network: A built classifier, which is trained in place.
        beta: The weight of the robust term.
        inner_distance: What the attack maximises, as for `TRADES`.
        tau: How many more steps the attack takes on an image once it is misclassified.
        tau_ramp_steps: That number rises linearly from 0 over this many training steps.
        **kwargs: The other arguments of `TRADES`.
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

    def maximize_distance(self, samples: Samples, distance: Distance) -> tf.Tensor:
        labels = samples.labels

        def objective(candidates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            logits = self.attack_logits(candidates)
            return distance(logits), is_fooled(logits, labels)

        tau = tf.cast(self.tau * self.ramp(self.tau_ramp_steps), tf.int32)
        start = self.attack_start(samples)
        return self.pgd_attack(objective, samples.images, start, steps_past_success=tau)

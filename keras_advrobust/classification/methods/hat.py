"""Helper-based adversarial training (Rade and Moosavi-Dezfooli, 2021)."""

from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.classification.methods.base import Samples, class_scores, inspect_outputs
from keras_advrobust.classification.methods.cross_entropy import CleanTraining
from keras_advrobust.classification.methods.losses import cross_entropy
from keras_advrobust.classification.methods.trades import TRADES
from keras_advrobust.errors import UserError
from keras_advrobust.step import Logs


class HAT(TRADES):
    """TRADES, and a cross-entropy on images beyond the budget that keeps margins from overgrowing.

    Args:
        network: As for `TRADES`, whose other arguments it takes too.
        helper: A cleanly trained classifier of the same classes, which gets frozen. Its answer for
            the attacked image is the label of the image beyond it.
        helper_weight: Of that cross-entropy.
        helper_scale: That image is this many times as far from the clean one as the attacked one.
    """

    title = "HAT"
    run_arguments = (*TRADES.run_arguments, "helper")

    def __init__(
        self,
        network: keras.Model,
        helper: keras.Model,
        *,
        beta: float = 2.5,
        inner_distance: str = "kl",
        helper_weight: float = 0.5,
        helper_scale: float = 2.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, beta=beta, inner_distance=inner_distance, **kwargs)
        if {id(weight) for weight in helper.weights} & {id(weight) for weight in network.weights}:
            raise UserError("HAT's helper shares weights with the network. Give it a copy.")
        if inspect_outputs(helper).classes != self.num_classes:
            raise UserError(f"HAT's helper must have the network's {self.num_classes} classes.")
        helper.trainable = False
        self.helper, self.helper_weight, self.helper_scale = helper, helper_weight, helper_scale

    def outer_losses(self, samples: Samples, clean: tf.Tensor, adversarial: tf.Tensor) -> tf.Tensor:
        losses = super().outer_losses(samples, clean, adversarial)
        answers = tf.argmax(class_scores(self.helper, adversarial, training=False), -1)
        beyond = samples.images + self.helper_scale * (adversarial - samples.images)
        helped = cross_entropy(tf.one_hot(answers, self.num_classes), self(beyond, training=True))
        return losses + self.helper_weight * helped


class HelperTraining(CleanTraining):
    """Clean training that leaves its result in `helper` too, a network of the same shape."""

    def __init__(self, network: keras.Model, helper: keras.Model, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        helper.trainable = False
        self.helper = helper

    def train_step(self, data: Any) -> Logs:
        logs = super().train_step(data)
        for copy, weight in zip(self.helper.weights, self.network.weights, strict=True):
            copy.assign(weight.value)
        return logs

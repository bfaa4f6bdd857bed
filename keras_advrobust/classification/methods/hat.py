"""Helper-based adversarial training (Rade and Moosavi-Dezfooli, 2021)."""

from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.classification.methods.base import Samples
from keras_advrobust.classification.methods.cross_entropy import CleanTraining
from keras_advrobust.classification.methods.losses import cross_entropy
from keras_advrobust.classification.methods.trades import TRADES
from keras_advrobust.classification.models.network import class_scores, inspect_outputs
from keras_advrobust.errors import UserError
from keras_advrobust.step import Logs


class HAT(TRADES):
    """TRADES plus a cross-entropy on helper examples, which keeps margins from growing too large.

    Args:
        network: A built classifier, which is trained in place.
        helper: A cleanly trained classifier of the same classes, which gets frozen. Its prediction
            for the adversarial image x + δ is the label of the helper example.
        beta: The weight of the robust term.
        inner_distance: What the attack maximises, as for `TRADES`.
        helper_weight: The weight of the helper examples' cross-entropy.
        helper_scale: The helper example is x + helper_scale · δ.
        **kwargs: The other arguments of `TRADES`.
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
            raise UserError("HAT's `helper` shares weights with the network. Give it a copy.")
        if inspect_outputs(helper).num_classes != self.num_classes:
            raise UserError(f"HAT's `helper` must have the network's {self.num_classes} classes.")
        helper.trainable = False
        self.helper, self.helper_weight, self.helper_scale = helper, helper_weight, helper_scale

    def outer_losses(self, samples: Samples, clean: tf.Tensor, adversarial: tf.Tensor) -> tf.Tensor:
        losses = super().outer_losses(samples, clean, adversarial)
        helper_labels = tf.argmax(class_scores(self.helper, adversarial, training=False), -1)
        examples = samples.images + self.helper_scale * (adversarial - samples.images)
        targets = tf.one_hot(helper_labels, self.num_classes)
        return losses + self.helper_weight * cross_entropy(targets, self(examples, training=True))


class HelperTraining(CleanTraining):
    """Clean training that also copies its weights to `helper`, a network of the same shape."""

    def __init__(self, network: keras.Model, helper: keras.Model, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        helper.trainable = False
        self.helper = helper

    def train_step(self, data: Any) -> Logs:
        logs = super().train_step(data)
        for copy, weight in zip(self.helper.weights, self.network.weights, strict=True):
            copy.assign(weight.value)
        return logs

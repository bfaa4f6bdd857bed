"""The training step that every classification method shares."""

import contextlib
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_advrobust import distributed
from keras_advrobust.attacks.lost_gradients import with_lifted_gradient
from keras_advrobust.classification.distances import cross_entropy
from keras_advrobust.classification.top_class_share import TopClassShare
from keras_advrobust.errors import UserError
from keras_advrobust.layers.precision import uses_float16
from keras_advrobust.step import Gradients, Logs, TrainingStep


class Samples(NamedTuple):
    images: tf.Tensor  # float32 [B, H, W, C] in [0, 1]
    targets: tf.Tensor  # class probabilities [B, classes]
    seeds: tf.Tensor  # [B, 2], for `layers.draws`


class TrainingMethod(TrainingStep):
    """Trains a classifier on images and integer labels. A method defines `sample_losses`.

    `train_step` reports running means since `reset_metrics`: the `loss`, and the `accuracy` and
    `top_class_share` of the logits that `sample_losses` returns.

    Args:
        network: Maps float32 images [B, H, W, C] in [0, 1] to logits [B, classes], and has an
            `output_shape`. It is trained in place, and is the model to save.
    """

    def __init__(self, network: keras.Model, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        self.num_classes = network.output_shape[-1]
        if self.num_classes < 2:
            raise UserError(f"{network.name} has one output. Give it one logit for each class.")
        means = [keras.metrics.Mean(name=name) for name in ("loss", "accuracy")]
        self.trackers = [*means, TopClassShare(self.num_classes)]

    def sample_losses(self, samples: Samples, tape: tf.GradientTape) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a micro-batch's losses [B] to descend, and the logits [B, classes] to report on.

        `tape` is recording: pause it to attack.
        """
        raise NotImplementedError

    def perturbed_weights(self, samples: Samples) -> contextlib.AbstractContextManager[None]:
        """The scope in which the losses of this replica's `samples` are computed."""
        return contextlib.nullcontext()

    def call(self, images: tf.Tensor, training: bool | None = False) -> tf.Tensor:
        """The network's logits, as float32."""
        return tf.cast(self.network(images, training=training), tf.float32)

    def attack_logits(self, candidates: tf.Tensor) -> tf.Tensor:
        """Logits in inference mode, for an attack that follows only their gradient's sign."""
        logits = self(candidates, training=False)
        return with_lifted_gradient(logits) if uses_float16(self.network) else logits

    def compute_gradients(self, data: tuple[tf.Tensor, tf.Tensor]) -> tuple[Gradients, Logs]:
        images, targets = self._unpack(data)
        samples = Samples(images, targets, self.sample_seeds(images))
        size = global_size(images)
        with self.perturbed_weights(samples):
            return self.sum_over_batch(self._loss_gradients, samples, size)

    def test_step(self, data: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Scores unattacked images, with cross-entropy as the loss."""
        images, targets = self._unpack(data)
        logits = self(images)
        losses = cross_entropy(targets, logits)
        return self.track(distributed.total(_logs(losses, logits, targets, global_size(images))))

    def ramp(self, steps: int) -> tf.Tensor | float:
        """Rises evenly from `1 / steps` at the first step to 1 at step `steps`, and stays there."""
        if steps <= 1:
            return 1.0
        return tf.minimum(tf.cast(self.steps_taken() + 1, tf.float32) / steps, 1.0)

    def _loss_gradients(self, samples: Samples, size: tf.Tensor) -> tuple[Gradients, Logs]:
        weights = [weight.value for weight in self.trainable_weights]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            losses, logits = self.sample_losses(samples, tape)
            loss = tf.reduce_sum(losses) * (self.loss_scale() / size)
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        dense = [tf.convert_to_tensor(gradient) for gradient in gradients]
        return dense, _logs(losses, logits, samples.targets, size)

    def _unpack(self, data: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        images, labels = map(tf.convert_to_tensor, data)
        if not images.dtype.is_floating:
            raise UserError(
                f"The images are {images.dtype.name}. Convert them to float32 in [0, 1]: "
                "divide 8-bit pixels by 255."
            )
        if labels.shape.rank != 1 or not labels.dtype.is_integer:
            raise UserError(
                f"The labels are {labels.dtype.name} of shape {labels.shape}. "
                "Give one integer class index for each image."
            )
        images = tf.cast(images, tf.float32)
        targets = tf.one_hot(tf.cast(labels, tf.int32), self.num_classes)
        tf.debugging.Assert(
            tf.reduce_max(tf.abs(images - 0.5)) < 0.501,  # leaves room for a resize's rounding
            ["Scale the images to [0, 1]: the network normalises them itself."],
        )
        tf.debugging.Assert(
            tf.reduce_all(tf.reduce_sum(targets, axis=-1) > 0),
            [f"Number the labels from 0 to {self.num_classes - 1}, as the network's outputs are."],
        )
        return images, targets


def global_size(images: tf.Tensor) -> tf.Tensor:
    """The number of images on all replicas, as float32."""
    return distributed.total(tf.cast(tf.shape(images)[0], tf.float32))


def _logs(losses: tf.Tensor, logits: tf.Tensor, targets: tf.Tensor, size: tf.Tensor) -> Logs:
    """These samples' shares of the figures of a batch of `size`."""
    predicted = tf.argmax(logits, -1)
    return {
        "loss": tf.reduce_sum(losses) / size,
        "accuracy": tf.reduce_sum(tf.cast(predicted == tf.argmax(targets, -1), tf.float32)) / size,
        "top_class_share": tf.reduce_sum(tf.one_hot(predicted, logits.shape[-1]), 0),
    }

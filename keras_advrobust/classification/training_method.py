"""The training step that every classification method shares."""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.classification.distances import cross_entropy
from keras_advrobust.classification.top_class_share import TopClassShare
from keras_advrobust.errors import UserError
from keras_advrobust.layers.fused import fast_gradients


class TrainingMethod(keras.Model):
    """Wraps a network and trains it. A method defines `sample_losses`.

    `train_step` reports running means since `reset_metrics`: the `loss`, and the `accuracy` and
    `top_class_share` of the logits that `sample_losses` returns.

    Args:
        network: Maps float32 images [B, H, W, C] in [0, 1] to logits [B, classes], and has an
            `output_shape`. It is trained in place, and is the model to save.
        seed: With the step and the replica, decides every random draw.
    """

    def __init__(self, network: keras.Model, *, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.network = network
        self.seed = seed
        self.num_classes = network.output_shape[-1]
        if self.num_classes < 2:
            raise UserError(f"{network.name} has one output. Give it one logit for each class.")
        self.mean_loss = keras.metrics.Mean(name="loss")
        self.accuracy = keras.metrics.Mean(name="accuracy")
        self.top_class_share = TopClassShare(self.num_classes)
        self.built = True

    def sample_losses(
        self, images: tf.Tensor, targets: tf.Tensor, tape: tf.GradientTape
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the losses [B] to descend, and the logits [B, classes] to report on.

        `targets` are class probabilities [B, classes]. `tape` is recording: pause it to attack.
        """
        raise NotImplementedError

    def perturbed_weights(
        self, images: tf.Tensor, targets: tf.Tensor
    ) -> contextlib.AbstractContextManager[None]:
        """The scope in which the losses and their gradients are computed."""
        return contextlib.nullcontext()

    @property
    def metrics(self) -> list[keras.Metric]:
        # Keras would add a second "loss" on compiling.
        return [self.mean_loss, self.accuracy, self.top_class_share]

    def call(self, images: tf.Tensor, training: bool | None = False) -> tf.Tensor:
        """The network's logits, as float32."""
        return tf.cast(self.network(images, training=training), tf.float32)

    def train_step(self, data: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Takes one step on float32 images [B, H, W, C] in [0, 1] and integer labels [B]."""
        images, targets = self._unpack(data)
        variables = self.network.trainable_variables
        with fast_gradients(), self.perturbed_weights(images, targets):
            with tf.GradientTape() as tape:
                losses, logits = self.sample_losses(images, targets, tape)
                loss = self.optimizer.scale_loss(tf.nn.compute_average_loss(losses))
            gradients = tape.gradient(loss, variables)
        self.optimizer.apply(gradients, variables)
        return self._report(losses, logits, targets)

    def test_step(self, data: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Scores unattacked images, with cross-entropy as the loss."""
        images, targets = self._unpack(data)
        logits = self(images)
        return self._report(cross_entropy(targets, logits), logits, targets)

    def steps_taken(self) -> tf.Tensor:
        return tf.cast(self.optimizer.iterations, tf.int32)

    def ramp(self, steps: int) -> tf.Tensor | float:
        """Rises evenly from `1 / steps` at the first step to 1 at step `steps`, and stays there."""
        if steps <= 1:
            return 1.0
        return tf.minimum(tf.cast(self.steps_taken() + 1, tf.float32) / steps, 1.0)

    def step_seed(self) -> tf.Tensor:
        """A seed for TensorFlow's stateless draws that differs between steps and replicas."""
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return tf.random.fold_in(tf.stack([self.seed, self.steps_taken()]), replica)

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

    def _report(
        self, losses: tf.Tensor, logits: tf.Tensor, targets: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        predicted = tf.argmax(logits, axis=-1)
        self.mean_loss.update_state(losses)
        self.accuracy.update_state(tf.cast(predicted == tf.argmax(targets, axis=-1), tf.float32))
        self.top_class_share.update_state(predicted)
        return {metric.name: metric.result() for metric in self.metrics}

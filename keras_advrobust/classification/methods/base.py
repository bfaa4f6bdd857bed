"""The base classes of the classification training methods."""

import contextlib
import math
from typing import Any, ClassVar, NamedTuple

import keras
import tensorflow as tf

from keras_advrobust import distributed
from keras_advrobust.attacks.base import check_epsilon
from keras_advrobust.attacks.signed_gradient import (
    EPSILON_UNIT,
    Objective,
    project,
    run_pgd,
    with_rescaled_gradient,
)
from keras_advrobust.classification.methods.losses import cross_entropy
from keras_advrobust.classification.models.network import class_scores, inspect_outputs
from keras_advrobust.errors import UserError
from keras_advrobust.layers import rng
from keras_advrobust.layers.precision import uses_float16
from keras_advrobust.step import Gradients, Logs, TrainingStep
from keras_advrobust.utils.validation import require_count, require_positive

_SMALLEST_PROBABILITY = 1e-30  # its reciprocal, the log's gradient, leaves room for loss scaling


class Samples(NamedTuple):
    """A batch as the training methods see it. Every field has one row per sample."""

    images: tf.Tensor  # float32 [B, H, W, C] in [0, 1]
    targets: tf.Tensor  # class probabilities [B, classes]
    seeds: tf.Tensor  # [B, 2], for `layers.rng`
    extra: Any = ()  # a nest of [B, ...] for the method's own use

    @property
    def labels(self) -> tf.Tensor:
        """The most probable classes of `targets`, int32 [B]."""
        return tf.argmax(self.targets, -1, tf.int32)


class TrainingMethod(TrainingStep):
    """Trains a classifier on batches of (images, labels). A subclass defines `sample_losses`.

    Labels are class numbers [B] or probabilities [B, classes], alone or as a dict's "labels".

    `train_step` reports running means since `reset_metrics`: the `loss`, and the `accuracy` and
    `top_class_share` of the logits that `sample_losses` returns.

    Args:
        network: Maps float32 images [B, H, W, C] in [0, 1] to logits [B, classes], or to their
            softmax. It must be built. It is trained in place, and is the model to save.
        **kwargs: `seed` and `clip_norm`, as for `TrainingStep`.
    """

    title: ClassVar[str] = "custom"  # the name of its training stage
    run_arguments: ClassVar[tuple[str, ...]] = ()  # the arguments that a `Curriculum` fills in

    def __init__(self, network: keras.Model, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        self.num_classes, self._gives_probabilities = inspect_outputs(network)
        means = [keras.metrics.Mean(name=name) for name in ("loss", "accuracy")]
        self.trackers = [*means, TopClassShare(self.num_classes)]

    def sample_losses(self, samples: Samples, tape: tf.GradientTape) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a micro-batch's losses [B] to minimise, and logits [B, classes] for the metrics.

        `tape` is recording, so attack inside `tape.stop_recording()`.
        """
        raise NotImplementedError

    def perturbed_weights(self, samples: Samples) -> contextlib.AbstractContextManager[None]:
        """Returns a scope around the loss's passes, in which a method may perturb the weights."""
        return contextlib.nullcontext()

    def call(self, images: tf.Tensor, training: bool | None = False) -> tf.Tensor:
        """The network's logits, as float32."""
        scores = class_scores(self.network, images, training)
        return tf.math.log(scores + _SMALLEST_PROBABILITY) if self._gives_probabilities else scores

    def attack_logits(self, candidates: tf.Tensor) -> tf.Tensor:
        """Logits in inference mode, for an attack that follows only their gradient's sign."""
        logits = self(candidates, training=False)
        return with_rescaled_gradient(logits) if uses_float16(self.network) else logits

    def unpack(self, data: Any) -> Samples:
        """Validates this replica's batch, and adds the seeds for the current step."""
        images, targets = self._validate_batch(data)
        return Samples(images, targets, self.sample_seeds(images))

    def compute_gradients(self, data: Any) -> tuple[Gradients, Logs]:
        samples = self.unpack(data)
        size = distributed.global_size(samples.images)
        with self.perturbed_weights(samples):
            return self.sum_over_batch(self.loss_gradients, samples, size)

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        """Scores unattacked images, with cross-entropy as the loss."""
        images, targets = self._validate_batch(data)
        logits = self(images)
        losses = cross_entropy(targets, logits)
        logs = _batch_logs(losses, logits, targets, distributed.global_size(images))
        return self.track(distributed.all_reduce_sum(logs))

    def check_logs(self, logs: Logs) -> Logs:
        if self.jit_compile and math.isnan(logs["loss"]):
            raise UserError(
                "The loss is NaN. Scale the images to [0, 1] and number the labels from 0 to "
                f"{self.num_classes - 1}, or lower the learning rate. Then build the network again."
            )
        return logs

    def ramp(self, steps: int) -> tf.Tensor | float:
        """Rises linearly from `1 / steps` at the first step to 1 at step `steps`, and stays 1."""
        if steps <= 1:
            return 1.0
        return tf.minimum(tf.cast(self.steps_taken() + 1, tf.float32) / steps, 1.0)

    def loss_gradients(self, samples: Samples, size: tf.Tensor) -> tuple[Gradients, Logs]:
        """Returns a micro-batch's part of the gradients and metrics of a global batch of `size`."""
        weights = [weight.value for weight in self.trainable_weights]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            losses, logits = self.sample_losses(samples, tape)
            losses += sum(tf.cast(penalty, tf.float32) for penalty in self.network.losses)
            loss = tf.reduce_sum(losses) * (self.loss_scale() / size)
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        dense = [tf.convert_to_tensor(gradient) for gradient in gradients]
        return dense, _batch_logs(losses, logits, samples.targets, size)

    def _validate_batch(self, data: Any) -> tuple[tf.Tensor, tf.Tensor]:
        if len(data) != 2:
            raise UserError("Give batches of (images, labels), with no sample or class weights.")
        labels = data[1]["labels"] if isinstance(data[1], dict) else data[1]
        images, labels = tf.convert_to_tensor(data[0]), tf.convert_to_tensor(labels)
        if not images.dtype.is_floating:
            raise UserError(
                f"The images are {images.dtype.name}. Convert them to float32 in [0, 1]: "
                "divide 8-bit pixels by 255."
            )
        if labels.shape[1:] == [self.num_classes]:
            targets = tf.cast(labels, tf.float32)
        elif labels.shape.rank == 1 and labels.dtype.is_integer:
            targets = tf.one_hot(tf.cast(labels, tf.int32), self.num_classes)
        else:
            raise UserError(
                f"The labels are {labels.dtype.name} of shape {labels.shape}. "
                f"Give each image one integer class index, or {self.num_classes} probabilities."
            )
        images = tf.cast(images, tf.float32)
        is_scaled = tf.reduce_max(tf.abs(images - 0.5)) < 0.501  # tolerates a resize's rounding
        is_labelled = tf.reduce_all(tf.abs(tf.reduce_sum(targets, axis=-1) - 1) < 0.01)
        tf.debugging.Assert(
            is_scaled, ["Scale the images to [0, 1]: the network normalises them itself."]
        )
        tf.debugging.Assert(
            is_labelled,
            [f"Number the labels from 0 to {self.num_classes - 1}, or make each row add up to 1."],
        )
        # XLA drops assertions, so bad input also makes the loss NaN, which `check_logs` reports.
        return images, tf.where(is_scaled & is_labelled, targets, math.nan)


class MultiStepMethod(TrainingMethod):
    """The base class of methods that run a multi-step PGD attack, in inference mode.

    Args:
        network: A built classifier, which is trained in place.
        epsilon: The largest change to a pixel value, in units of 1/255.
        step_size: The attack's step size, in units of 1/255.
        attack_steps: How many steps the attack takes.
        attack_ramp_steps: That number rises linearly from 1 over this many training steps.
        **kwargs: The arguments of `TrainingMethod`.
    """

    run_arguments: ClassVar[tuple[str, ...]]
    run_arguments = ("epsilon", "step_size", "attack_steps", "attack_ramp_steps")

    def __init__(
        self,
        network: keras.Model,
        *,
        epsilon: float = 8.0,
        step_size: float = 2.0,
        attack_steps: int = 10,
        attack_ramp_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        check_epsilon(epsilon)
        require_count("`attack_steps`", attack_steps)
        require_positive("`step_size`", step_size)
        self.epsilon, self.step_size = epsilon, step_size
        self.attack_steps, self.attack_ramp_steps = attack_steps, attack_ramp_steps

    @property
    def eps(self) -> float:
        """`epsilon` on the images' [0, 1] scale."""
        return self.epsilon * EPSILON_UNIT

    def pgd_attack(
        self, objective: Objective, images: tf.Tensor, start: tf.Tensor, **options: Any
    ) -> tf.Tensor:
        """Calls `run_pgd` with this training step's attack settings, which `options` override."""
        steps = self.attack_steps
        if self.attack_ramp_steps:
            added = (steps - 1) * self.steps_taken() // self.attack_ramp_steps
            steps = tf.minimum(1 + added, steps)
        options = {"radius": self.eps, "step_size": self.step_size * EPSILON_UNIT, **options}
        return run_pgd(objective, images, start, steps=steps, **options)


def uniform_start(samples: Samples, eps: float | tf.Tensor) -> tf.Tensor:
    """Returns a uniform random start within `eps`, a scalar or [B, 1, 1, 1], and in [0, 1]."""
    images = samples.images
    noise = eps * (2 * rng.uniform(samples.seeds, keras.ops.shape(images)[1:]) - 1)
    return project(images + noise, images, eps)


class TopClassShare(keras.metrics.Metric):
    """The fraction of predictions that went to the most frequent class. Near 1 is a collapse."""

    def __init__(self, num_classes: int, name: str = "top_class_share") -> None:
        super().__init__(name=name)
        self.counts = self.add_variable((num_classes,), "zeros", name="counts")

    def update_state(self, predictions_per_class: tf.Tensor) -> None:
        self.counts.assign_add(predictions_per_class)

    def result(self) -> tf.Tensor:
        return tf.math.divide_no_nan(tf.reduce_max(self.counts), tf.reduce_sum(self.counts))


def _batch_logs(losses: tf.Tensor, logits: tf.Tensor, targets: tf.Tensor, size: tf.Tensor) -> Logs:
    """Returns these samples' part of the metrics of a global batch of `size`."""
    predicted = tf.argmax(logits, -1)
    return {
        "loss": tf.reduce_sum(losses) / size,
        "accuracy": tf.reduce_sum(tf.cast(predicted == tf.argmax(targets, -1), tf.float32)) / size,
        "top_class_share": tf.reduce_sum(tf.one_hot(predicted, logits.shape[-1]), 0),
    }

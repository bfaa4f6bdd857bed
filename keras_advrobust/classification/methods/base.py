"""The training step that every classification method shares."""

import contextlib
import math
from typing import Any, ClassVar, NamedTuple

import keras
import tensorflow as tf

from keras_advrobust import distributed
from keras_advrobust.attacks.base import check_epsilon
from keras_advrobust.attacks.classifier import Classifier
from keras_advrobust.attacks.signed_gradient import (
    LEVEL,
    Objective,
    project,
    run_pgd,
    with_lifted_gradient,
)
from keras_advrobust.classification.methods.losses import cross_entropy
from keras_advrobust.classification.models.network import AttentionNetwork
from keras_advrobust.errors import UserError
from keras_advrobust.layers import rng
from keras_advrobust.layers.precision import uses_float16
from keras_advrobust.step import Gradients, Logs, TrainingStep
from keras_advrobust.utils.validation import require_count, require_positive

_FREE_SIDE = 224  # stands in for a side that the network leaves open


class Outputs(NamedTuple):
    classes: int
    are_probabilities: bool


def class_scores(network: keras.Model, images: tf.Tensor, training: bool | None) -> tf.Tensor:
    """The network's one output, bare or in a list or dict, as float32 [B, classes]."""
    return tf.cast(tf.nest.flatten(network(images, training=training))[0], tf.float32)


def inspect_outputs(network: keras.Model) -> Outputs:
    if isinstance(network, AttentionNetwork):
        return Outputs(network.num_classes, False)
    blank = tf.zeros([1, *(side or _FREE_SIDE for side in _input_shape(network)[1:])])
    classifier = Classifier(network)
    tf.function(classifier.logits, autograph=False).get_concrete_function(blank)
    shape = class_scores(network, blank, training=False).shape
    if shape.rank != 2 or shape[1] < 2 or classifier.output_kind == "sigmoid":
        raise UserError(
            f"{network.name} does not choose among classes. Give it one logit for each class, "
            "of shape [batch, classes], with no activation or a softmax."
        )
    return Outputs(shape[1], classifier.output_kind != "logits")


def require_built(network: keras.Model) -> None:
    if not network.built:
        raise UserError(f"{network.name} is not built. Call it once on a batch of images first.")


def _input_shape(network: keras.Model) -> tuple[int | None, ...]:
    require_built(network)
    shape = getattr(network, "input_shape", None)
    shape = shape or (network.get_build_config() or {}).get("input_shape")
    if not shape or not isinstance(shape[-1], int):
        raise UserError(f"{network.name} must take one input, a batch of images [B, H, W, C].")
    return shape


class TopClassShare(keras.metrics.Metric):
    """The share of all predictions since the last reset that went to the commonest class."""

    def __init__(self, num_classes: int, name: str = "top_class_share") -> None:
        super().__init__(name=name)
        self.counts = self.add_variable((num_classes,), "zeros", name="counts")

    def update_state(self, predictions_per_class: tf.Tensor) -> None:
        self.counts.assign_add(predictions_per_class)

    def result(self) -> tf.Tensor:
        return tf.math.divide_no_nan(tf.reduce_max(self.counts), tf.reduce_sum(self.counts))


_SMALLEST_PROBABILITY = 1e-30  # its reciprocal, the logarithm's gradient, leaves room to scale


class Samples(NamedTuple):
    images: tf.Tensor  # float32 [B, H, W, C] in [0, 1]
    targets: tf.Tensor  # class probabilities [B, classes]
    seeds: tf.Tensor  # [B, 2], for `layers.draws`
    extra: Any = ()  # a nest of [B, ...] that a method carries along

    @property
    def labels(self) -> tf.Tensor:
        """The likeliest classes, int32 [B]."""
        return tf.argmax(self.targets, -1, tf.int32)


class TrainingMethod(TrainingStep):
    """Trains a classifier on batches of (images, labels). A method defines `sample_losses`.

    Labels are class numbers [B] or probabilities [B, classes], bare or under a dict's "labels".

    `train_step` reports running means since `reset_metrics`: the `loss`, and the `accuracy` and
    `top_class_share` of the logits that `sample_losses` returns.

    Args:
        network: Maps float32 images [B, H, W, C] in [0, 1] to logits [B, classes], or to their
            softmax. It must be built. It is trained in place, and is the model to save.
    """

    title: ClassVar[str] = "custom"  # names its stage of a run
    run_arguments: ClassVar[tuple[str, ...]] = ()  # the arguments that a `Curriculum` fills in

    def __init__(self, network: keras.Model, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        self.num_classes, self._gives_probabilities = inspect_outputs(network)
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
        scores = class_scores(self.network, images, training)
        return tf.math.log(scores + _SMALLEST_PROBABILITY) if self._gives_probabilities else scores

    def attack_logits(self, candidates: tf.Tensor) -> tf.Tensor:
        """Logits in inference mode, for an attack that follows only their gradient's sign."""
        logits = self(candidates, training=False)
        return with_lifted_gradient(logits) if uses_float16(self.network) else logits

    def unpack(self, data: Any) -> Samples:
        """Checks this replica's batch, and adds what the present step needs to train on it."""
        images, targets = self._checked(data)
        return Samples(images, targets, self.sample_seeds(images))

    def compute_gradients(self, data: Any) -> tuple[Gradients, Logs]:
        samples = self.unpack(data)
        size = distributed.global_size(samples.images)
        with self.perturbed_weights(samples):
            return self.sum_over_batch(self.loss_gradients, samples, size)

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        """Scores unattacked images, with cross-entropy as the loss."""
        images, targets = self._checked(data)
        logits = self(images)
        losses = cross_entropy(targets, logits)
        return self.track(
            distributed.all_reduce_sum(
                _logs(losses, logits, targets, distributed.global_size(images))
            )
        )

    def check_logs(self, logs: Logs) -> Logs:
        if self.jit_compile and math.isnan(logs["loss"]):
            raise UserError(
                "The loss is NaN. Scale the images to [0, 1] and number the labels from 0 to "
                f"{self.num_classes - 1}, or lower the learning rate. Then build the network again."
            )
        return logs

    def ramp(self, steps: int) -> tf.Tensor | float:
        """Rises evenly from `1 / steps` at the first step to 1 at step `steps`, and stays there."""
        if steps <= 1:
            return 1.0
        return tf.minimum(tf.cast(self.steps_taken() + 1, tf.float32) / steps, 1.0)

    def loss_gradients(self, samples: Samples, size: tf.Tensor) -> tuple[Gradients, Logs]:
        """A micro-batch's share of the gradients and figures of a batch of `size`."""
        weights = [weight.value for weight in self.trainable_weights]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            losses, logits = self.sample_losses(samples, tape)
            losses += sum(tf.cast(penalty, tf.float32) for penalty in self.network.losses)
            loss = tf.reduce_sum(losses) * (self.loss_scale() / size)
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        dense = [tf.convert_to_tensor(gradient) for gradient in gradients]
        return dense, _logs(losses, logits, samples.targets, size)

    def _checked(self, data: Any) -> tuple[tf.Tensor, tf.Tensor]:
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
        is_scaled = tf.reduce_max(tf.abs(images - 0.5)) < 0.501  # room for a resize's rounding
        is_labelled = tf.reduce_all(tf.abs(tf.reduce_sum(targets, axis=-1) - 1) < 0.01)
        tf.debugging.Assert(
            is_scaled, ["Scale the images to [0, 1]: the network normalises them itself."]
        )
        tf.debugging.Assert(
            is_labelled,
            [f"Number the labels from 0 to {self.num_classes - 1}, or make each row add up to 1."],
        )
        # XLA drops assertions. A loss of NaN gets out, to `check_logs`.
        return images, tf.where(is_scaled & is_labelled, targets, math.nan)


def _logs(losses: tf.Tensor, logits: tf.Tensor, targets: tf.Tensor, size: tf.Tensor) -> Logs:
    """These samples' shares of the figures of a batch of `size`."""
    predicted = tf.argmax(logits, -1)
    return {
        "loss": tf.reduce_sum(losses) / size,
        "accuracy": tf.reduce_sum(tf.cast(predicted == tf.argmax(targets, -1), tf.float32)) / size,
        "top_class_share": tf.reduce_sum(tf.one_hot(predicted, logits.shape[-1]), 0),
    }


class MultiStepMethod(TrainingMethod):
    """A method whose attack takes several signed steps, in inference mode.

    Args:
        network: As for `TrainingMethod`.
        epsilon: The attack's budget, in 8-bit levels.
        step_size: The attack's step, in 8-bit levels.
        attack_steps: How many steps the attack takes.
        attack_ramp_steps: Their number rises evenly from 1 over this many training steps.
    """

    run_arguments: ClassVar[tuple[str, ...]] = (
        "epsilon",
        "step_size",
        "attack_steps",
        "attack_ramp_steps",
    )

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
        require_count("ATTACK_STEPS", attack_steps)
        require_positive("ATTACK_STEP_SIZE", step_size)
        self.epsilon, self.step_size = epsilon, step_size
        self.attack_steps, self.attack_ramp_steps = attack_steps, attack_ramp_steps

    @property
    def radius(self) -> float:
        """The budget on the [0, 1] scale."""
        return self.epsilon * LEVEL

    def pgd_attack(
        self, objective: Objective, images: tf.Tensor, start: tf.Tensor, **options: Any
    ) -> tf.Tensor:
        """`run_pgd` with this step's settings, save those in `options`."""
        steps = self.attack_steps
        if self.attack_ramp_steps:
            added = (steps - 1) * self.steps_taken() // self.attack_ramp_steps
            steps = tf.minimum(1 + added, steps)
        options = {"radius": self.radius, "step_size": self.step_size * LEVEL, **options}
        return run_pgd(objective, images, start, steps=steps, **options)


def uniform_start(samples: Samples, radius: float | tf.Tensor) -> tf.Tensor:
    """Images drawn evenly from within `radius`, a scalar or [B, 1, 1, 1], and from [0, 1]."""
    images = samples.images
    offset = radius * (2 * rng.uniform(samples.seeds, keras.ops.shape(images)[1:]) - 1)
    return project(images + offset, images, radius)

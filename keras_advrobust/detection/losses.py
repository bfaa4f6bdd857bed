"""The focal and Huber losses, per image."""

import functools
from collections.abc import Callable

import tensorflow as tf

from keras_advrobust.detection.targets import BACKGROUND, Targets
from keras_advrobust.layers import fused

Outputs = dict[str, tf.Tensor]
"""`class_logits`: float32 [B, anchors, classes]. `box_codes`: float32 [B, anchors, 4]."""


class DetectionLoss:
    """Sigmoid focal loss on the classes and Huber loss on the boxes of positive anchors.

    Args:
        alpha: The weight of a positive class target; negatives get the rest of 1.
        gamma: How sharply easy targets are discounted.
        huber_delta: The box error at which the loss turns from quadratic to linear.
        box_weight: Multiplies the box loss.
    """

    def __init__(
        self,
        alpha: float = 0.25,
        gamma: float = 1.5,
        huber_delta: float = 0.1,
        box_weight: float = 50.0,
    ) -> None:
        self.huber_delta = huber_delta
        self.box_weight = box_weight
        self._focal_loss = _focal_loss_function(alpha, gamma)

    def __call__(self, outputs: Outputs, targets: Targets) -> tuple[tf.Tensor, tf.Tensor]:
        """Each image's share [B] of the batch's class loss and of its weighted box loss."""
        positive = tf.cast(targets["classes"] != BACKGROUND, tf.float32)
        normalizer = 1 + tf.reduce_sum(positive)
        class_loss = self._focal_loss(outputs["class_logits"], targets["classes"])
        error = tf.abs(outputs["box_codes"] - targets["boxes"])
        quadratic = tf.minimum(error, self.huber_delta)
        huber = tf.reduce_mean(quadratic * (error - quadratic / 2), -1)
        box_loss = self.box_weight * tf.reduce_sum(huber * positive, -1)
        return class_loss / normalizer, box_loss / normalizer

    def random_targets(self, outputs: Outputs, seed: tf.Tensor) -> Targets:
        """Wrong answers for a targeted attack: a random class and box for every anchor."""
        class_seed, box_seed = tf.unstack(tf.random.split(seed))
        shape, classes = tf.shape(outputs["box_codes"]), outputs["class_logits"].shape[-1]
        return {
            "classes": tf.random.stateless_uniform(shape[:-1], class_seed, 0, classes, tf.int32),
            "boxes": tf.random.stateless_uniform(shape, box_seed, -1.0, 1.0),
        }


@functools.cache
def _focal_loss_function(alpha: float, gamma: float) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """The focal loss summed per image, with value and gradient each one pass over the logits."""

    # These forms are chosen for XLA's CPU loops: log1p, or a shared exp, makes them 4 times slower.
    def terms(logits: tf.Tensor, classes: tf.Tensor) -> tuple[tf.Tensor, ...]:
        is_target = classes[..., None] == tf.range(tf.shape(logits)[-1])
        margin = tf.where(is_target, -logits, logits)  # how far the answer leans the wrong way
        miss = tf.sigmoid(margin)  # 1 - p_t
        return is_target, margin, miss, miss * tf.sqrt(miss) if gamma == 1.5 else miss**gamma

    @fused.kernel
    def value(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        is_target, margin, _, focus = terms(logits, classes)
        cross_entropy = tf.nn.relu(margin) + tf.math.log(1 + tf.exp(-tf.abs(margin)))
        return tf.reduce_sum(tf.where(is_target, alpha, 1 - alpha) * focus * cross_entropy, 2)

    @fused.kernel
    def gradient(upstream: tf.Tensor, logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        is_target, _, miss, focus = terms(logits, classes)
        hit = 1 - miss
        slope = focus * (miss - gamma * hit * tf.math.log(tf.maximum(hit, 1e-30)))
        return upstream[:, None, None] * tf.where(is_target, -alpha, 1 - alpha) * slope

    @tf.custom_gradient
    def focal_loss(logits: tf.Tensor, classes: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, None]:
            return tf.ensure_shape(gradient(upstream, logits, classes), logits.shape), None

        total = tf.reduce_sum(value(logits, classes), 1)
        return tf.ensure_shape(total, logits.shape[:1]), backward

    return focal_loss

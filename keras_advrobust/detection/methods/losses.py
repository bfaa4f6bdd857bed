"""The focal and Huber losses, per image."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from keras_advrobust.detection.anchors import BACKGROUND, Targets, overlaps_of_codes
from keras_advrobust.layers import fused, rng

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
        """Each image's class loss [B] and weighted box loss [B], summed over its anchors."""
        positive = tf.cast(targets["classes"] != BACKGROUND, tf.float32)
        logits, codes = (tf.cast(outputs[key], tf.float32) for key in ("class_logits", "box_codes"))
        class_loss = self._focal_loss(logits, targets["classes"])
        error = tf.abs(codes - targets["boxes"])
        quadratic = tf.minimum(error, self.huber_delta)
        huber = tf.reduce_mean(quadratic * (error - quadratic / 2), -1)
        box_loss = self.box_weight * tf.reduce_sum(huber * positive, -1)
        return class_loss, box_loss

    def count_positives(self, targets: Targets) -> tf.Tensor:
        """Training divides the losses by 1 plus this count over the global batch."""
        return tf.reduce_sum(tf.cast(targets["classes"] != BACKGROUND, tf.float32))

    def random_targets(self, outputs: Outputs, seeds: tf.Tensor) -> Targets:
        """Wrong answers for a targeted attack: a random class and box for every anchor."""
        _, anchors, classes = keras.ops.shape(outputs["class_logits"])
        values = rng.uniform(seeds, [anchors, 5])
        return {
            "classes": tf.cast(values[..., 0] * classes, tf.int32),
            "boxes": 2 * values[..., 1:] - 1,
        }


class QualityLoss(DetectionLoss):
    """The quality focal loss (Li et al., NeurIPS 2020) on the classes, and GIoU loss on the boxes.

    A positive anchor's class target is the IoU of its predicted box, so tight boxes score highest.

    Args:
        box_weight: Multiplies the box loss.
    """

    def __init__(self, box_weight: float = 2.0) -> None:
        super().__init__(alpha=0.5, gamma=2.0, box_weight=box_weight)

    def __call__(self, outputs: Outputs, targets: Targets) -> tuple[tf.Tensor, tf.Tensor]:
        classes = targets["classes"]
        positive = tf.cast(classes != BACKGROUND, tf.float32)
        logits, codes = (tf.cast(outputs[key], tf.float32) for key in ("class_logits", "box_codes"))
        iou, giou = overlaps_of_codes(codes, targets["boxes"])
        # All outputs count as background in one fused pass. The few true ones are then corrected.
        as_background = self._focal_loss(logits, tf.fill(tf.shape(classes), BACKGROUND))
        true = tf.reduce_sum(logits * tf.one_hot(classes, tf.shape(logits)[-1]), -1)
        quality, score, softplus = tf.stop_gradient(iou), tf.sigmoid(true), tf.nn.softplus(true)
        correction = tf.square(score - quality) * (softplus - quality * true)
        correction -= tf.square(score) * softplus
        class_loss = as_background + 0.5 * tf.reduce_sum(positive * correction, -1)
        return class_loss, self.box_weight * tf.reduce_sum(positive * (1 - giou), -1)


LOSSES: dict[str, Callable[[], DetectionLoss]] = {"focal": DetectionLoss, "quality": QualityLoss}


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

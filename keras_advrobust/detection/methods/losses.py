"""The detection losses, computed per image."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from keras_advrobust.detection.anchors import BACKGROUND, Targets, iou_and_giou
from keras_advrobust.detection.models.network import Outputs
from keras_advrobust.layers import fused, rng


class DetectionLoss:
    """Sigmoid focal loss on the classes and Huber loss on the boxes of positive anchors.

    Args:
        alpha: The weight of a positive class target. Negatives get 1 - alpha.
        gamma: The focusing exponent, which down-weights easy targets.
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
        logits, deltas = _float32_outputs(outputs)
        class_loss = self._focal_loss(logits, targets["classes"])
        error = tf.abs(deltas - targets["boxes"])
        quadratic = tf.minimum(error, self.huber_delta)
        huber = tf.reduce_mean(quadratic * (error - quadratic / 2), -1)
        box_loss = self.box_weight * tf.reduce_sum(huber * positive, -1)
        return class_loss, box_loss

    def count_positives(self, targets: Targets) -> tf.Tensor:
        """Training divides the losses by 1 plus this count over the global batch."""
        return tf.reduce_sum(tf.cast(targets["classes"] != BACKGROUND, tf.float32))

    def random_targets(self, outputs: Outputs, seeds: tf.Tensor) -> Targets:
        """Returns the goal of a targeted attack: a random class and box deltas for every anchor."""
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
        logits, deltas = _float32_outputs(outputs)
        iou, giou = iou_and_giou(deltas, targets["boxes"])
        # One fused pass treats every logit as background. The few positives are then corrected.
        as_background = self._focal_loss(logits, tf.fill(tf.shape(classes), BACKGROUND))
        true_logit = tf.reduce_sum(logits * tf.one_hot(classes, tf.shape(logits)[-1]), -1)
        quality, score = tf.stop_gradient(iou), tf.sigmoid(true_logit)
        softplus = tf.nn.softplus(true_logit)
        correction = tf.square(score - quality) * (softplus - quality * true_logit)
        correction -= tf.square(score) * softplus
        class_loss = as_background + 0.5 * tf.reduce_sum(positive * correction, -1)
        return class_loss, self.box_weight * tf.reduce_sum(positive * (1 - giou), -1)


LOSSES: dict[str, Callable[[], DetectionLoss]] = {"focal": DetectionLoss, "quality": QualityLoss}


def _float32_outputs(outputs: Outputs) -> list[tf.Tensor]:
    return [tf.cast(outputs[key], tf.float32) for key in ("class_logits", "box_codes")]


@functools.cache
def _focal_loss_function(alpha: float, gamma: float) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """The focal loss summed per image, with value and gradient each one pass over the logits."""

    # These forms are chosen for XLA's CPU loops: log1p, or a shared exp, makes them 4 times slower.
    def terms(logits: tf.Tensor, classes: tf.Tensor) -> tuple[tf.Tensor, ...]:
        is_target = classes[..., None] == tf.range(tf.shape(logits)[-1])
        margin = tf.where(is_target, -logits, logits)  # positive when the prediction is wrong
        p_wrong = tf.sigmoid(margin)  # 1 - p_t
        modulation = p_wrong * tf.sqrt(p_wrong) if gamma == 1.5 else p_wrong**gamma
        return is_target, margin, p_wrong, modulation

    @fused.kernel
    def value(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        is_target, margin, _, modulation = terms(logits, classes)
        cross_entropy = tf.nn.relu(margin) + tf.math.log(1 + tf.exp(-tf.abs(margin)))
        return tf.reduce_sum(tf.where(is_target, alpha, 1 - alpha) * modulation * cross_entropy, 2)

    @fused.kernel
    def gradient(upstream: tf.Tensor, logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        is_target, _, p_wrong, modulation = terms(logits, classes)
        p_t = 1 - p_wrong
        derivative = modulation * (p_wrong - gamma * p_t * tf.math.log(tf.maximum(p_t, 1e-30)))
        return upstream[:, None, None] * tf.where(is_target, -alpha, 1 - alpha) * derivative

    @tf.custom_gradient
    def focal_loss(logits: tf.Tensor, classes: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, None]:
            return tf.ensure_shape(gradient(upstream, logits, classes), logits.shape), None

        total = tf.reduce_sum(value(logits, classes), 1)
        return tf.ensure_shape(total, logits.shape[:1]), backward

    return focal_loss

"""Slow, direct versions of the detection formulas, as independent expected values."""

import tensorflow as tf


def iou(a, b):
    height = max(0.0, min(a[2], b[2]) - max(a[0], b[0]))
    width = max(0.0, min(a[3], b[3]) - max(a[1], b[1]))
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return height * width / (areas - height * width)


def giou(a, b):
    hull = (max(a[2], b[2]) - min(a[0], b[0])) * (max(a[3], b[3]) - min(a[1], b[1]))
    union = ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])) / (1 + iou(a, b))
    return iou(a, b) - (hull - union) / hull


def quality_losses(outputs, targets):
    """Per-image quality focal loss and weighted GIoU loss."""

    def corners(deltas):
        centre, size = deltas[..., :2], tf.exp(deltas[..., 2:])
        return centre - size / 2, centre + size / 2

    def area(low, high):
        return tf.reduce_prod(tf.nn.relu(high - low), -1)

    (low, high), (true_low, true_high) = corners(outputs["box_codes"]), corners(targets["boxes"])
    intersection = area(tf.maximum(low, true_low), tf.minimum(high, true_high))
    hull = area(tf.minimum(low, true_low), tf.maximum(high, true_high))
    union = area(low, high) + area(true_low, true_high) - intersection
    logits = outputs["class_logits"]
    onehot = tf.one_hot(targets["classes"], logits.shape[-1])
    soft = onehot * tf.stop_gradient(intersection / union)[..., None]
    focal = (tf.sigmoid(logits) - soft) ** 2 * tf.nn.sigmoid_cross_entropy_with_logits(soft, logits)
    box = tf.reduce_sum(onehot, -1) * (1 - intersection / union + (hull - union) / hull)
    return tf.reduce_sum(focal, [1, 2]) / 2, 2 * tf.reduce_sum(box, 1)


def losses(outputs, targets, gamma=1.5):
    """Per-image class loss and weighted box loss."""
    logits = outputs["class_logits"]
    onehot = tf.one_hot(targets["classes"], logits.shape[-1], dtype=logits.dtype)
    p = tf.sigmoid(logits)
    p_t = onehot * p + (1 - onehot) * (1 - p)
    alpha_t = 0.25 * onehot + 0.75 * (1 - onehot)
    focal = alpha_t * (1 - p_t) ** gamma * tf.nn.sigmoid_cross_entropy_with_logits(onehot, logits)
    error = tf.abs(outputs["box_codes"] - targets["boxes"])
    huber = tf.where(error <= 0.1, error**2 / 2, 0.1 * (error - 0.05))
    positive = tf.reduce_sum(onehot, -1, keepdims=True)
    n = 1 + tf.reduce_sum(positive)
    return tf.reduce_sum(focal, [1, 2]) / n, 50 * tf.reduce_sum(huber * positive, [1, 2]) / (4 * n)

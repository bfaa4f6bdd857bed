"""Limits the norm of each gradient, and then their joint norm."""

import tensorflow as tf


def clip(
    gradients: list[tf.Tensor], limit: float, factor: float | tf.Tensor
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Clips and multiplies by `factor` in one pass. Also returns the norm, or 0 on overflow."""
    norms = tf.sqrt(2 * tf.stack([tf.nn.l2_loss(gradient) for gradient in gradients]))
    scales = limit / tf.maximum(norms, limit)
    scales *= factor * limit / tf.maximum(tf.norm(norms * scales), limit)
    clipped = [g * scale for g, scale in zip(gradients, tf.unstack(scales), strict=True)]
    norm = tf.norm(norms)
    return clipped, tf.where(tf.math.is_finite(norm), norm, 0.0)

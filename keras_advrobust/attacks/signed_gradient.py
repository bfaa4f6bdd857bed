"""The step that every L-infinity gradient attack is made of."""

import tensorflow as tf

from keras_advrobust.layers import fused

LEVEL = 1 / 255
"""One 8-bit level: the unit of budgets in configs, flags and public arguments."""


def project(candidates: tf.Tensor, images: tf.Tensor, radius: float | tf.Tensor) -> tf.Tensor:
    """Clips `candidates` to within `radius` of `images`, and to [0, 1]."""
    return tf.clip_by_value(
        candidates, tf.maximum(images - radius, 0.0), tf.minimum(images + radius, 1.0)
    )


def signed_step(
    current: tf.Tensor,
    gradient: tf.Tensor,
    step_size: float | tf.Tensor,
    images: tf.Tensor,
    radius: float | tf.Tensor,
) -> tf.Tensor:
    """Moves `current` up the gradient's sign and projects it. Sizes are on the [0, 1] scale.

    A pixel whose gradient is NaN stays where it is.
    """
    step = _fused_step if fused.is_enabled() else _step
    inputs = current, gradient, step_size, images, radius
    arguments = (tf.convert_to_tensor(value, tf.float32) for value in inputs)
    return tf.stop_gradient(tf.ensure_shape(step(*arguments), current.shape))


def without_nan(gradient: tf.Tensor) -> tf.Tensor:
    # `tf.where` can broadcast, and is many times slower for it.
    is_nan = tf.math.is_nan(gradient)
    return tf.raw_ops.Select(condition=is_nan, x=tf.zeros_like(gradient), y=gradient)


def _step(
    current: tf.Tensor,
    gradient: tf.Tensor,
    step_size: tf.Tensor,
    images: tf.Tensor,
    radius: tf.Tensor,
) -> tf.Tensor:
    return project(current + step_size * tf.sign(without_nan(gradient)), images, radius)


_fused_step = fused.kernel(_step)

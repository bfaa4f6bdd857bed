"""The step that every L-infinity gradient attack is made of."""

import tensorflow as tf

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
    """Moves `current` up the gradient's sign and projects it. Sizes are on the [0, 1] scale."""
    return tf.stop_gradient(project(current + step_size * tf.sign(gradient), images, radius))

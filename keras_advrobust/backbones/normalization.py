"""The input normalisations that pretrained weights expect."""

import dataclasses
import statistics
from collections.abc import Sequence

import keras
import tensorflow as tf

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_TYPICAL_STD = 0.225
_ROUNDING_ERROR = 0.51 / 255  # padding may have been rounded to 8 bits


@dataclasses.dataclass(frozen=True)
class Normalization:
    """How weights expect RGB in [0, 1] to be scaled, and what they expect as padding."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    padding: tuple[float, float, float]


NORMALIZATIONS = {
    "imagenet": Normalization(IMAGENET_MEAN, IMAGENET_STD, padding=IMAGENET_MEAN),
    "advprop": Normalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5), padding=(0.0, 0.0, 0.0)),
}


def normalize(images: tf.Tensor, mean: Sequence[float], std: Sequence[float]) -> tf.Tensor:
    """Normalises float32 [B, H, W, 3] by whole rows, as a CPU is slow to broadcast 3 values."""
    batch, height, width, _ = shape = keras.ops.shape(images)
    rows = tf.reshape(images, [batch, height, 3 * width])
    means, stds = (tf.tile(tf.constant(x, tf.float32), [width]) for x in (mean, std))
    return tf.reshape((rows - means) / stds, shape)


def standardize(images: tf.Tensor, normalization: Normalization) -> tf.Tensor:
    """Normalises each image of [B, H, W, 3] by its own mean colour and standard deviation.

    Padding is left out of the statistics, and becomes 0.
    """
    batch, height, width, _ = shape = keras.ops.shape(images)
    rows = tf.reshape(images, [batch, height, 3 * width])
    mask = tf.reshape(image_mask(images, normalization.padding), [batch, height, 3 * width])
    count = tf.maximum(tf.reduce_sum(tf.reduce_sum(mask, 2), 1), 1)[:, None, None]
    sums = tf.reduce_sum(tf.reshape(tf.reduce_sum(mask * rows, 1), [batch, 1, width, 3]), 2)
    centred = mask * (rows - tf.tile(3 * sums / count, [1, 1, width]))
    variance = tf.reduce_sum(tf.reduce_sum(tf.square(centred), 2), 1)[:, None, None] / count
    gain = _TYPICAL_STD / statistics.mean(normalization.std)
    return tf.reshape(centred * (gain * tf.math.rsqrt(variance + _ROUNDING_ERROR**2)), shape)


def image_mask(images: tf.Tensor, padding: Sequence[float]) -> tf.Tensor:
    """Float32 [B, H, W, 3]: 0 in the rows and columns that hold only `padding`, and 1 elsewhere."""
    batch, height, width, _ = shape = keras.ops.shape(images)
    rows = tf.reshape(tf.stop_gradient(images), [batch, height, 3 * width])
    difference = tf.abs(rows - tf.tile(tf.constant(padding, tf.float32), [width]))
    in_row = tf.reduce_max(difference, 2, keepdims=True)
    in_column = tf.reduce_max(tf.reshape(tf.reduce_max(difference, 1), [batch, 1, width, 3]), 3)
    in_row, in_column = (tf.cast(x > _ROUNDING_ERROR, tf.float32) for x in (in_row, in_column))
    return tf.reshape(in_row * tf.repeat(in_column, 3, axis=2), shape)

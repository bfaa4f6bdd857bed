"""The input scalings that pretrained weights expect."""

import dataclasses
from collections.abc import Sequence

import keras
import tensorflow as tf

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class Normalization:
    """How weights expect RGB in [0, 1] to be scaled, and what they expect as padding."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    padding: tuple[float, float, float]


def normalize(images: tf.Tensor, mean: Sequence[float], std: Sequence[float]) -> tf.Tensor:
    """Scales float32 [B, H, W, 3] by whole rows: a CPU is slow to broadcast only 3 values."""
    batch, height, width, _ = shape = keras.ops.shape(images)
    rows = tf.reshape(images, [batch, height, 3 * width])
    means, stds = (tf.tile(tf.constant(x, tf.float32), [width]) for x in (mean, std))
    return tf.reshape((rows - means) / stds, shape)


NORMALIZATIONS = {
    "imagenet": Normalization(IMAGENET_MEAN, IMAGENET_STD, padding=IMAGENET_MEAN),
    "advprop": Normalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5), padding=(0.0, 0.0, 0.0)),
}

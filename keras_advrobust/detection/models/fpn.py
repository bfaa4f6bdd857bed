"""The pyramid's levels, and RetinaNet's top-down feature pyramid."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_advrobust.backbones.resnet import NORM_SETTINGS
from keras_advrobust.layers.conv import Conv, built_norm

LEVELS = (3, 4, 5, 6, 7)


class FPN(keras.layers.Layer):
    """Maps the backbone's C3 to C5 to P3 to P7, each with `channels` channels."""

    def __init__(self, input_channels: Sequence[int], channels: int) -> None:
        super().__init__(name="fpn")
        with keras.name_scope(self.name):
            self.laterals = [
                Conv(inputs, channels, bias=0.0, name=f"lateral{level}")
                for level, inputs in zip(LEVELS, input_channels, strict=False)
            ]
            self.convs = [
                Conv(channels, channels, 3, 2 if level > 5 else 1, bias=0.0, name=f"p{level}")
                for level in LEVELS
            ]
            self.norms = [built_norm(channels, f"norm{level}", **NORM_SETTINGS) for level in LEVELS]
        self.built = True

    def call(self, features: list[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        c3, c4, c5 = (lateral(x) for lateral, x in zip(self.laterals, features, strict=True))
        c4 += upsample(c5, like=c4)
        c3 += upsample(c4, like=c3)
        p3, p4, p5 = (conv(x) for conv, x in zip(self.convs, (c3, c4, c5), strict=False))
        p6 = self.convs[3](p5)
        levels = p3, p4, p5, p6, self.convs[4](tf.nn.relu(p6))
        return [norm(x, training=training) for norm, x in zip(self.norms, levels, strict=True)]


def upsample(x: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Upsamples 2× by nearest neighbour. XLA cannot compile the gradient of `tf.image.resize`."""
    batch, height, width, channels = keras.ops.shape(x)
    rows = tf.reshape(tf.concat([x, x], -1), [batch, height, 2 * width * channels])
    doubled = tf.reshape(tf.concat([rows, rows], -1), [batch, 2 * height, 2 * width, channels])
    if like.shape.is_fully_defined() and doubled.shape == like.shape:
        return doubled
    _, height, width, _ = keras.ops.shape(like)
    return doubled[:, :height, :width]

"""The class and box heads that every pyramid level shares."""

import keras
import tensorflow as tf

from keras_advrobust.detection.bifpn import LEVELS
from keras_advrobust.layers import fused, recomputed
from keras_advrobust.layers.conv import Conv, built_norm


class Head(keras.layers.Layer):
    """Maps P3 to P7 to [B, anchors, values]. Levels share convolutions but not BatchNorm."""

    def __init__(
        self, channels: int, depth: int, anchors_per_cell: int, values: int, bias: float, name: str
    ) -> None:
        super().__init__(name=name)
        self.values = values
        with keras.name_scope(name):
            self.blocks = [HeadBlock(channels, f"block{index}") for index in range(depth)]
            self.depthwise = _conv(channels, None, 3, name="depthwise")
            self.projection = _conv(channels, anchors_per_cell * values, bias=bias, name="output")
        self.built = True

    def call(self, features: list[tf.Tensor], training: bool | None = None) -> tf.Tensor:
        for block in self.blocks:
            features = recomputed(block, features, training=training)
        batch, _, _, channels = keras.ops.shape(features[0])
        # Joining the levels before the projection moves far less memory than after it.
        cells = [tf.reshape(self.depthwise(x), [batch, -1, channels]) for x in features]
        return tf.reshape(self.projection(tf.concat(cells, 1)), [batch, -1, self.values])


class HeadBlock(keras.layers.Layer):
    def __init__(self, channels: int, name: str) -> None:
        super().__init__(name=name)
        with keras.name_scope(name):
            self.depthwise = _conv(channels, None, 3, name="depthwise")
            self.pointwise = _conv(channels, channels, bias=0.0, name="pointwise")
            self.norms = [built_norm(channels, f"norm{level}") for level in LEVELS]
        self.built = True

    def call(self, features: list[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        return [
            fused.swish(self.pointwise.normalized(self.depthwise(x), norm, training))
            for x, norm in zip(features, self.norms, strict=True)
        ]


def _conv(
    inputs: int, outputs: int | None, size: int = 1, *, name: str, bias: float | None = None
) -> Conv:
    initializer = keras.initializers.VarianceScaling()
    return Conv(inputs, outputs, size, bias=bias, initializer=initializer, name=name)

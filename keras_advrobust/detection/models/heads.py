"""The class and box heads that every pyramid level shares."""

import keras
import tensorflow as tf

from keras_advrobust.backbones.resnet import NORM_SETTINGS
from keras_advrobust.detection.models.fpn import LEVELS
from keras_advrobust.layers import fused, recomputed
from keras_advrobust.layers.conv import Conv, built_norm


class Head(keras.layers.Layer):
    """Maps P3 to P7 to [B, anchors, values]. Levels share convolutions but not BatchNorm."""

    def __init__(
        self, channels: int, depth: int, num_anchors: int, values: int, bias: float, name: str
    ) -> None:
        super().__init__(name=name)
        self.values = values
        with keras.name_scope(name):
            self.make_layers(channels, depth, num_anchors * values, bias)
        self.built = True

    def make_layers(self, channels: int, depth: int, outputs: int, bias: float) -> None:
        """Makes `blocks`, and the `projection` that has the bias."""
        raise NotImplementedError

    def project(self, features: list[tf.Tensor]) -> tf.Tensor:
        """Returns the outputs [B, locations, ...] of all levels."""
        raise NotImplementedError

    def call(self, features: list[tf.Tensor], training: bool | None = None) -> tf.Tensor:
        for block in self.blocks:
            features = recomputed(block, features, training=training)
        batch = keras.ops.shape(features[0])[0]
        return tf.reshape(self.project(features), [batch, -1, self.values])


class SeparableHead(Head):
    """EfficientDet's head, of depthwise separable convolutions."""

    def make_layers(self, channels: int, depth: int, outputs: int, bias: float) -> None:
        self.blocks = [HeadBlock(channels, f"block{index}") for index in range(depth)]
        self.depthwise = _separable_conv(channels, None, 3, name="depthwise")
        self.projection = _separable_conv(channels, outputs, bias=bias, name="output")

    def project(self, features: list[tf.Tensor]) -> tf.Tensor:
        # Concatenating the levels before the projection moves far less memory than after it.
        return self.projection(_concat_levels([self.depthwise(x) for x in features])[:, :, None])


class HeadBlock(keras.layers.Layer):
    def __init__(self, channels: int, name: str) -> None:
        super().__init__(name=name)
        with keras.name_scope(name):
            self.depthwise = _separable_conv(channels, None, 3, name="depthwise")
            self.pointwise = _separable_conv(channels, channels, bias=0.0, name="pointwise")
            self.norms = [built_norm(channels, f"norm{level}") for level in LEVELS]
        self.built = True

    def call(self, features: list[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        return [
            fused.swish(self.pointwise.normalized(self.depthwise(x), norm, training))
            for x, norm in zip(features, self.norms, strict=True)
        ]


class DenseHead(Head):
    """RetinaNet's head, of ordinary 3×3 convolutions."""

    def make_layers(self, channels: int, depth: int, outputs: int, bias: float) -> None:
        self.blocks = [DenseHeadBlock(channels, f"block{index}") for index in range(depth)]
        self.projection = _dense_conv(channels, outputs, bias, "output")

    def project(self, features: list[tf.Tensor]) -> tf.Tensor:
        return _concat_levels([self.projection(x) for x in features])


class DenseHeadBlock(keras.layers.Layer):
    def __init__(self, channels: int, name: str) -> None:
        super().__init__(name=name)
        with keras.name_scope(name):
            self.conv = _dense_conv(channels, channels, 0.0, "conv")
            self.norms = [built_norm(channels, f"norm{level}", **NORM_SETTINGS) for level in LEVELS]
        self.built = True

    def call(self, features: list[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        # Folding the BatchNorm into the convolution would copy the large kernel for each level.
        return [
            tf.nn.relu(norm(self.conv(x), training=training))
            for x, norm in zip(features, self.norms, strict=True)
        ]


def _concat_levels(levels: list[tf.Tensor]) -> tf.Tensor:
    """Flattens and concatenates feature maps [B, H, W, C] to [B, locations, C]."""
    batch, _, _, channels = keras.ops.shape(levels[0])
    return tf.concat([tf.reshape(x, [batch, -1, channels]) for x in levels], 1)


def _separable_conv(
    inputs: int, outputs: int | None, size: int = 1, *, name: str, bias: float | None = None
) -> Conv:
    initializer = keras.initializers.VarianceScaling()
    return Conv(inputs, outputs, size, bias=bias, initializer=initializer, name=name)


def _dense_conv(inputs: int, outputs: int, bias: float, name: str) -> Conv:
    initializer = keras.initializers.RandomNormal(stddev=0.01)
    return Conv(inputs, outputs, 3, bias=bias, initializer=initializer, name=name)

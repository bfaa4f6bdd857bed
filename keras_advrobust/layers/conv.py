"""Convolutions that fold in the following BatchNorm whenever it uses its moving statistics."""

from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.layers import fused
from keras_advrobust.layers.split_batch_norm import SplitBatchNormalization


def built_norm(
    channels: int, name: str, epsilon: float = 1e-3, momentum: float = 0.99, gamma: str = "ones"
) -> SplitBatchNormalization:
    """Returns a built split BatchNorm for [B, H, W, channels]. `gamma` names an initializer."""
    norm = SplitBatchNormalization(momentum, epsilon, gamma_initializer=gamma, name=name)
    norm.build((None, None, None, channels))
    return norm


class Conv(keras.layers.Layer):
    """A convolution over [B, H, W, C], in its input's precision. It is built on construction.

    Args:
        inputs: Input channels.
        outputs: Output channels, or None for a depthwise convolution.
        size: The kernel's side, odd.
        stride: The output's sides are the input's divided by this, rounded up.
        bias: The bias's initial value, or None for no bias.
        initializer: The kernel's initializer.
        symmetric_padding: Pad all sides alike, as PyTorch does. TensorFlow's "same" padding puts
            the extra pixel at the bottom and right.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int | None,
        size: int = 1,
        stride: int = 1,
        *,
        bias: float | None = None,
        initializer: str | keras.Initializer = "glorot_uniform",
        symmetric_padding: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.depthwise = outputs is None
        self.size, self.stride = size, stride
        self.symmetric_padding = symmetric_padding
        with keras.name_scope(self.name):
            shape: tuple[int, ...] = (size, size, inputs, outputs or 1)
            self.kernel = self.add_weight(shape, initializer, name="kernel", autocast=False)
            self.bias = None
            if bias is not None:
                constant = keras.initializers.Constant(bias)
                shape = (outputs or inputs,)
                self.bias = self.add_weight(shape, constant, name="bias", autocast=False)
        self.built = True

    def call(
        self, x: tf.Tensor, scale: tf.Tensor | None = None, shift: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Returns `conv(x) * scale + shift`."""
        kernel = tf.convert_to_tensor(self.kernel)
        bias = None if self.bias is None else tf.convert_to_tensor(self.bias)
        if scale is not None:
            kernel *= scale[:, None] if self.depthwise else scale
            bias = shift if bias is None else bias * scale + shift
        if (self.size, self.stride, self.depthwise) == (1, 1, False):
            return fused.pointwise_conv(x, kernel, bias)
        x = self._convolve(x, tf.cast(kernel, x.dtype))
        return x if bias is None else tf.nn.bias_add(x, tf.cast(bias, x.dtype))

    def normalized(
        self, x: tf.Tensor, norm: SplitBatchNormalization, training: bool | None
    ) -> tf.Tensor:
        """Returns `norm(self(x))`."""
        if norm.uses_batch_statistics(training):
            return norm(self(x), training=training)
        return self(x, *norm.scale_and_shift())

    def _convolve(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        padding = "SAME"
        if self.symmetric_padding and self.stride > 1:
            margin = [self.size // 2] * 2
            x, padding = tf.pad(x, [[0, 0], margin, margin, [0, 0]]), "VALID"
        if self.depthwise:
            return fused.depthwise_conv(x, kernel, self.stride, padding)
        return tf.nn.conv2d(x, kernel, self.stride, padding)


class ConvNorm(keras.layers.Layer):
    """A `Conv`, which takes the further arguments, followed by a `built_norm`."""

    def __init__(
        self,
        inputs: int,
        outputs: int | None,
        *,
        name: str,
        epsilon: float = 1e-3,
        momentum: float = 0.99,
        gamma: str = "ones",
        **conv: Any,
    ) -> None:
        super().__init__(name=name, autocast=False)
        with keras.name_scope(name):
            self.conv = Conv(inputs, outputs, name="conv", **conv)
            self.norm = built_norm(outputs or inputs, "norm", epsilon, momentum, gamma)
        self.built = True

    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return self.conv.normalized(x, self.norm, training)

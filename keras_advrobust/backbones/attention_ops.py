"""The operations that take most of a vision transformer's time, beside its matrix products.

As in `layers.fused`, each is ordinary TensorFlow outside `fast_gradients`.
"""

import functools
import math
from collections.abc import Callable

import keras
import tensorflow as tf

from keras_advrobust.layers import fused


def gelu(x: tf.Tensor) -> tf.Tensor:
    """The exact GELU, not the tanh approximation."""
    if not fused.is_enabled():
        return _gelu(x)
    # XLA makes a faster loop for one axis than for several.
    return tf.reshape(_fused_gelu(tf.reshape(x, [-1])), keras.ops.shape(x))


def grouped_conv(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """A size-keeping convolution of [B, H, W, C] with a kernel [k, k, C / groups, O]."""
    if fused.has_accelerator() or _grouped_conv_has_gradient(x.dtype):
        return tf.nn.conv2d(x, kernel, 1, "SAME")
    groups = x.shape[-1] // kernel.shape[2]
    pairs = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True)
    return tf.concat([tf.nn.conv2d(part, weights, 1, "SAME") for part, weights in pairs], -1)


@functools.cache
def _grouped_conv_has_gradient(dtype: tf.DType) -> bool:
    """On a CPU it has one only with oneDNN, and TensorFlow has no public way to ask for that."""
    with tf.init_scope():
        x = tf.zeros([1, 3, 3, 4], dtype)
        try:
            tf.raw_ops.Conv2DBackpropFilter(
                input=x, filter_sizes=[3, 3, 2, 4], out_backprop=x, strides=[1] * 4, padding="SAME"
            )
        except tf.errors.OpError:
            return False
    return True


def _normal_cdf(x: tf.Tensor) -> tf.Tensor:
    return 0.5 + 0.5 * tf.math.erf(x * math.sqrt(0.5))


def _gelu(x: tf.Tensor) -> tf.Tensor:
    return x * _normal_cdf(x)


_gelu_kernel = fused.kernel(_gelu)


@fused.kernel
def _gelu_backward(upstream: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    density = tf.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    return upstream * (_normal_cdf(x) + x * density)


@tf.custom_gradient
def _fused_gelu(x: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    def backward(upstream: tf.Tensor) -> tf.Tensor:
        return _gelu_backward(upstream, x)

    return _gelu_kernel(x), backward

"""Operations with custom gradients that save passes over memory during training.

Outside `fast_gradients` each is ordinary TensorFlow, so an exported graph holds no custom
gradient and no forced XLA compilation.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from keras_advrobust.utils.runtime import scoped_value

_enabled = contextvars.ContextVar("fast_gradients", default=False)


def fast_gradients() -> contextlib.AbstractContextManager[bool]:
    """Turns the custom gradients on for whatever is traced inside. First derivatives only."""
    return scoped_value(_enabled, True)


def is_enabled() -> bool:
    return _enabled.get()


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def kernel(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Fuses a small function of tensors into one XLA loop, for use inside a custom gradient.

    XLA over a whole network is several times slower on a CPU, but is the fastest way to run a
    chain of element-wise operations.
    """

    @tf.function(jit_compile=True, autograph=False)
    def compiled(*tensors: tf.Tensor) -> tf.Tensor:
        with tf.device(None):  # otherwise it would be pinned to the replica that traced it
            return function(*tensors)

    @functools.cache
    def traced(*specs: tf.TensorSpec) -> Callable[..., tf.Tensor]:
        return compiled.get_concrete_function(*specs)

    def call(*tensors: tf.Tensor) -> tf.Tensor:
        # One trace serves every shape of a rank. Stopping the gradient keeps an active tape
        # from building a backward function that nothing would use.
        specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in tensors]
        return traced(*specs)(*map(tf.stop_gradient, tensors))

    return call


def swish(x: tf.Tensor) -> tf.Tensor:
    return _fused_swish(x) if is_enabled() else _swish(x)


def swish_and_mean(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Swish of [B, H, W, C], and its mean over H and W as [B, 1, 1, C]."""
    if is_enabled():
        return _fused_swish_and_mean(x)
    return _with_spatial_mean(_swish(x))


def pointwise_conv(x: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
    """A 1×1 convolution of [..., C] with weights [C, O] or [1, 1, C, O], plus the bias."""
    inputs, outputs = weights.shape[-2:]
    weights = tf.cast(weights, x.dtype)
    if bias is not None and x.shape.rank == 4 and not is_enabled():
        # For inference, oneDNN fuses a bias and a swish into a convolution, but not a matmul.
        product = tf.nn.conv2d(x, tf.reshape(weights, [1, 1, inputs, outputs]), 1, "SAME")
        return tf.nn.bias_add(product, tf.cast(bias, x.dtype))
    product = tf.matmul(tf.reshape(x, [-1, inputs]), tf.reshape(weights, [inputs, outputs]))
    if bias is not None:
        product = tf.nn.bias_add(product, tf.cast(bias, x.dtype))
    return tf.reshape(product, [*keras.ops.shape(x)[:-1], outputs])


def depthwise_conv(x: tf.Tensor, weights: tf.Tensor, stride: int, padding: str) -> tf.Tensor:
    """A depthwise convolution with weights [k, k, C, 1], k odd. At stride 1 it keeps the size."""
    if is_enabled() and not has_accelerator() and x.shape[1:].is_fully_defined():
        return _cpu_depthwise_conv(x, weights, stride, padding)
    return tf.nn.depthwise_conv2d(x, weights, [1, stride, stride, 1], padding)


def _swish(x: tf.Tensor) -> tf.Tensor:
    return x * tf.sigmoid(x)


def _swish_derivative(x: tf.Tensor) -> tf.Tensor:
    sigmoid = tf.sigmoid(x)
    return sigmoid * (1 + x * (1 - sigmoid))


def _with_spatial_mean(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return x, tf.cast(tf.reduce_mean(tf.cast(x, tf.float32), [1, 2], keepdims=True), x.dtype)


_swish_kernel = kernel(_swish)


@kernel
def _swish_backward(upstream: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return upstream * _swish_derivative(x)


@kernel
def _swish_and_mean_backward(upstream: tf.Tensor, d_mean: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    pixels = tf.cast(tf.shape(x)[1] * tf.shape(x)[2], tf.float32)  # too many for float16
    upstream += tf.cast(tf.cast(d_mean, tf.float32) / pixels, x.dtype)
    return upstream * _swish_derivative(x)


def _set_shape_like(result: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    result.set_shape(x.shape)
    return result


@tf.custom_gradient
def _fused_swish(x: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    def backward(upstream: tf.Tensor) -> tf.Tensor:
        return _set_shape_like(_swish_backward(upstream, x), x)

    return _set_shape_like(_swish_kernel(x), x), backward


@tf.custom_gradient
def _fused_swish_and_mean(x: tf.Tensor) -> tuple[tuple[tf.Tensor, tf.Tensor], Callable]:
    def backward(upstream: tf.Tensor, d_mean: tf.Tensor) -> tf.Tensor:
        return _set_shape_like(_swish_and_mean_backward(upstream, d_mean, x), x)

    return _with_spatial_mean(_set_shape_like(_swish_kernel(x), x)), backward


def _cpu_depthwise_conv(x: tf.Tensor, weights: tf.Tensor, stride: int, padding: str) -> tf.Tensor:
    strides, size = [1, stride, stride, 1], weights.shape[0]

    @tf.custom_gradient
    def convolve(x: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        result = tf.nn.depthwise_conv2d(x, weights, strides, padding)

        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            if stride == 1:
                flipped = tf.reverse(weights, [0, 1])
                input_gradient = tf.nn.depthwise_conv2d(upstream, flipped, strides, padding)
            else:
                input_gradient = tf.nn.depthwise_conv2d_backprop_input(
                    keras.ops.shape(x), weights, upstream, strides, padding
                )
            # Explicit padding avoids oneDNN's kernel, which is the slower one for 5×5.
            sides = zip(x.shape[1:3], result.shape[1:3], strict=True)
            excess = [max((output - 1) * stride + size - side, 0) for side, output in sides]
            margins = [[0, 0], *([n // 2, n - n // 2] for n in excess), [0, 0]]
            return input_gradient, tf.nn.depthwise_conv2d_backprop_filter(
                x, weights.shape, upstream, strides, padding if size == 3 else margins
            )

        return result, backward

    return convolve(x, weights)

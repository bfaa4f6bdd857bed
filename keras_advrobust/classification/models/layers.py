"""The layers and operations that DeiT and Visformer are built from."""

import functools
import math
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.backbones.timm_checkpoint import Assignments, TimmCheckpoint
from keras_advrobust.layers import fused
from keras_advrobust.layers.fused import pointwise_conv


class Linear(keras.layers.Layer):
    """A dense layer, or 1×1 convolution, over the last axis. It is built on construction."""

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool, initializer: keras.Initializer, name: str
    ) -> None:
        super().__init__(name=name)
        self.kernel = self.add_weight((inputs, outputs), initializer, name="kernel")
        self.bias = self.add_weight((outputs,), "zeros", name="bias") if bias else None
        self.built = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return pointwise_conv(x, self.kernel, self.bias)

    def timm_weights(self, checkpoint: TimmCheckpoint, prefix: str) -> Assignments:
        weight = checkpoint.tensor(f"{prefix}.weight")
        yield self.kernel, weight.reshape(len(weight), -1).T
        if self.bias is not None:
            yield self.bias, checkpoint.tensor(f"{prefix}.bias")


class SelfAttention(keras.layers.Layer):
    """Self-attention among tokens [B, N, C], with one kernel for queries, keys and values."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        bias: bool,
        initializer: Callable[[], keras.Initializer],
        name: str,
    ) -> None:
        super().__init__(name=name)
        self.heads = heads
        with keras.name_scope(name):
            self.qkv = Linear(width, 3 * width, bias=bias, initializer=initializer(), name="qkv")
            self.proj = Linear(width, width, bias=bias, initializer=initializer(), name="proj")
        self.built = True

    @property
    def kernels(self) -> list[keras.Variable]:
        return [self.qkv.kernel, self.proj.kernel]

    def call(self, tokens: tf.Tensor, first_only: bool = False) -> tf.Tensor:
        """With `first_only`, computes only the first token's output, as [B, 1, C]."""
        _, count, width = tokens.shape
        head_width = width // self.heads
        stacked = tf.reshape(self.qkv(tokens), [-1, count, 3, self.heads, head_width])
        queries, keys, values = tf.unstack(tf.transpose(stacked, [2, 0, 3, 1, 4]))
        if first_only:
            queries, count = queries[:, :, :1], 1
        scores = tf.matmul(queries * head_width**-0.5, keys, transpose_b=True)
        attended = tf.matmul(tf.nn.softmax(scores), values)
        return self.proj(tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), [-1, count, width]))

    def timm_weights(self, checkpoint: TimmCheckpoint, prefix: str) -> Assignments:
        yield from self.qkv.timm_weights(checkpoint, f"{prefix}.qkv")
        yield from self.proj.timm_weights(checkpoint, f"{prefix}.proj")


class PatchProjection(keras.layers.Layer):
    """Maps each square patch of [B, H, W, C] to one vector: [B, H / size, W / size, outputs]."""

    def __init__(
        self, inputs: int, outputs: int, size: int, initializer: keras.Initializer
    ) -> None:
        super().__init__(name="proj", autocast=False)  # it computes in its input's precision
        self.size = size
        self.kernel = self.add_weight((size, size, inputs, outputs), initializer, name="kernel")
        self.bias = self.add_weight((outputs,), "zeros", name="bias")
        self.built = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        # A matrix product has much faster gradients on a CPU than a strided convolution.
        _, height, width, channels = x.shape
        rows, columns, depth = height // self.size, width // self.size, self.size * channels
        patches = tf.transpose(tf.reshape(x, [-1, self.size, columns, depth]), [0, 2, 1, 3])
        patches = tf.reshape(patches, [-1, rows, columns, self.size * depth])
        kernel = tf.reshape(self.kernel, [self.size * depth, -1])
        return pointwise_conv(patches, kernel, self.bias)

    def timm_weights(self, checkpoint: TimmCheckpoint, prefix: str) -> Assignments:
        yield self.kernel, checkpoint.conv_kernel(prefix)
        yield self.bias, checkpoint.tensor(f"{prefix}.bias")


def small_normal() -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=0.02)


def he_normal() -> keras.Initializer:
    return keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")


def resample_positions(grid: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resizes position embeddings [h, w, C] to `size`, in the way timm does."""
    if grid.shape[:2] == tuple(size):
        return grid
    return tf.image.resize(grid, size, "bicubic", antialias=True).numpy()


def gelu(x: tf.Tensor) -> tf.Tensor:
    """The exact GELU, not the tanh approximation."""
    if not fused.is_enabled():
        return _gelu(x)
    # XLA compiles a faster loop for one axis than for several.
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
    """Tries the gradient, which on a CPU needs oneDNN. TensorFlow has no public check for that."""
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

"""Multi-head self-attention and the dense layer it is made of, shared by DeiT and Visformer."""

from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.backbones.timm_checkpoint import TimmCheckpoint
from keras_advrobust.layers.fused import pointwise_conv

Assignments = Iterator[tuple[keras.Variable, np.ndarray]]
"""Variables, each with the value that a checkpoint holds for it."""


def small_normal() -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=0.02)


def he_normal() -> keras.Initializer:
    return keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")


class Linear(keras.layers.Layer):
    """A dense layer, or 1×1 convolution, over the last axis. Its weights exist from the start."""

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
        """With `first_only`, answers for the first token alone, as [B, 1, C]."""
        _, count, width = tokens.shape
        head_width = width // self.heads
        stacked = tf.reshape(self.qkv(tokens), [-1, count, 3, self.heads, head_width])
        queries, keys, values = tf.unstack(tf.transpose(stacked, [2, 0, 3, 1, 4]))
        if first_only:
            queries, count = queries[:, :, :1], 1
        scores = tf.matmul(queries * head_width**-0.5, keys, transpose_b=True)
        mixed = tf.matmul(tf.nn.softmax(scores), values)
        return self.proj(tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, count, width]))

    def timm_weights(self, checkpoint: TimmCheckpoint, prefix: str) -> Assignments:
        yield from self.qkv.timm_weights(checkpoint, f"{prefix}.qkv")
        yield from self.proj.timm_weights(checkpoint, f"{prefix}.proj")

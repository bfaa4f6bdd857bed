"""Visformer (Chen et al., 2021): one convolutional stage, then two with attention."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.backbones.normalization import IMAGENET_MEAN, IMAGENET_STD
from keras_advrobust.backbones.timm_checkpoint import Assignments, TimmCheckpoint
from keras_advrobust.classification.models.layers import (
    Linear,
    PatchProjection,
    SelfAttention,
    gelu,
    grouped_conv,
    he_normal,
    resample_positions,
    small_normal,
)
from keras_advrobust.classification.models.network import AttentionNetwork, ImageSize
from keras_advrobust.errors import UserError
from keras_advrobust.layers import recomputed
from keras_advrobust.layers.conv import built_norm
from keras_advrobust.layers.fused import pointwise_conv

_GROUPS = 8
_STRIDE = 32
_batch_norm = functools.partial(built_norm, epsilon=1e-5, momentum=0.9)


@keras.saving.register_keras_serializable("keras_advrobust")
class Visformer(AttentionNetwork):
    """Visformer, by default the Tiny one: float32 RGB [B, H, W, 3] in [0, 1] to logits.

    Args:
        num_classes: The number of logits.
        image_size: One side or (height, width), multiples of 32.
        width: Channels of the second stage, a multiple of 8 and of `heads`. The first stage has
            half as many, and the third twice.
        depths: Blocks in each of the three stages.
        heads: The number of heads in each attention layer.
        stem_width: Channels of the first convolution.
        mean: Subtracted from each input channel.
        std: Divides each input channel.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        image_size: ImageSize = 224,
        *,
        width: int = 192,
        depths: Sequence[int] = (7, 4, 4),
        heads: int = 3,
        stem_width: int = 16,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, image_size, _STRIDE, mean, std, **kwargs)
        if width % heads or width % _GROUPS:
            raise UserError(
                f"Set Visformer's width ({width}) to a multiple of {_GROUPS} "
                f"and of its heads ({heads})."
            )
        self.width, self.depths = width, tuple(depths)
        self.heads, self.stem_width = heads, stem_width
        widths = stem_width, width // 2, width, 2 * width
        self.stem = Stem(stem_width)
        self.stages = [
            Stage(number, widths[number - 1], widths[number], depth, heads, self.image_size)
            for number, depth in zip((1, 2, 3), depths, strict=True)
        ]
        self.norm = _batch_norm(widths[-1], "norm")
        self.add_head(widths[-1])

    def features(self, normalized: tf.Tensor, training: bool | None) -> tf.Tensor:
        x = self.stem(normalized, training=training)
        for stage in self.stages[:-1]:
            x = stage(x, training=training)
        # With moving statistics, all that follows the last GELU is linear, so pooling can go first.
        pooled = not self.norm.uses_batch_statistics(training)
        x = self.stages[-1](x, training=training, pooled=pooled)
        return tf.reduce_mean(self.norm(x, training=training), [1, 2])

    def timm_weights(self, checkpoint: TimmCheckpoint) -> Assignments:
        yield from self.stem.timm_weights(checkpoint)
        for stage in self.stages:
            yield from stage.timm_weights(checkpoint)
        yield from checkpoint.batch_norm(self.norm, "norm")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "width": self.width,
            "depths": self.depths,
            "heads": self.heads,
            "stem_width": self.stem_width,
        }


class Stem(keras.layers.Layer):
    """A 7×7 convolution of stride 2, padded by 3 all round, then BatchNorm and ReLU."""

    def __init__(self, width: int) -> None:
        super().__init__(name="stem", autocast=False)
        with keras.name_scope(self.name, caller=self):
            self.kernel = self.add_weight(
                (7, 7, 3, width), he_normal(), name="kernel", autocast=False
            )
            self.norm = _batch_norm(width, "norm")
        self.built = True

    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if self.norm.uses_batch_statistics(training):
            return tf.nn.relu(self.norm(self._convolve(x, self.kernel), training=training))
        scale, shift = self.norm.scale_and_shift()
        return tf.nn.relu(tf.nn.bias_add(self._convolve(x, scale * self.kernel), shift))

    @staticmethod
    def _convolve(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        # The input gradient is slow for only 3 channels. Folding each 2×2 block of the image and of
        # the kernel into one pixel of 12 channels gives the same result.
        folded = tf.nn.space_to_depth(tf.pad(x, [[0, 0], [3, 3], [3, 3], [0, 0]]), 2)
        kernel = tf.reshape(tf.pad(kernel, [[0, 1], [0, 1], [0, 0], [0, 0]]), [4, 2, 4, 2, -1])
        kernel = tf.reshape(tf.transpose(kernel, [0, 2, 1, 3, 4]), [4, 4, 12, -1])
        return tf.nn.conv2d(folded, kernel, 1, "VALID")

    def timm_weights(self, checkpoint: TimmCheckpoint) -> Assignments:
        yield self.kernel, checkpoint.conv_kernel("stem.0")
        yield from checkpoint.batch_norm(self.norm, "stem.1")


class Stage(keras.layers.Layer):
    """Patch embedding, position embedding and blocks: convolutional in stage 1, then attention."""

    def __init__(
        self,
        number: int,
        inputs: int,
        width: int,
        depth: int,
        heads: int,
        image_size: Sequence[int],
    ) -> None:
        super().__init__(name=f"stage{number}")
        self.number = number
        grid = [side // (4 * 2**number) for side in image_size]
        with keras.name_scope(self.name, caller=self):
            self.patches = PatchProjection(inputs, width, 4 if number == 1 else 2, he_normal())
            self.norm = _batch_norm(width, "norm")
            self.positions = self.add_weight((*grid, width), small_normal(), name="positions")
            names = [f"block{index}" for index in range(depth)]
            self.blocks = [
                ConvolutionBlock(width, name) if number == 1 else AttentionBlock(width, heads, name)
                for name in names
            ]
        self.built = True

    def call(self, x: tf.Tensor, training: bool | None = None, **last_block: bool) -> tf.Tensor:
        x = self.norm(self.patches(x), training=training) + self.positions
        for block in self.blocks:
            options = last_block if block is self.blocks[-1] else {}
            x = recomputed(block, x, training=training, **options)
        return x

    def timm_weights(self, checkpoint: TimmCheckpoint) -> Assignments:
        yield from self.patches.timm_weights(checkpoint, f"patch_embed{self.number}.proj")
        yield from checkpoint.batch_norm(self.norm, f"patch_embed{self.number}.norm")
        grid = checkpoint.tensor(f"pos_embed{self.number}")[0].transpose(1, 2, 0)
        yield self.positions, resample_positions(grid, self.positions.shape[:2])
        for index, block in enumerate(self.blocks):
            yield from block.timm_weights(checkpoint, f"stage{self.number}.{index}")


class ConvolutionBlock(keras.layers.Layer):
    def __init__(self, width: int, name: str) -> None:
        super().__init__(name=name)
        hidden = 2 * width
        with keras.name_scope(name, caller=self):
            self.norm = _batch_norm(width, "norm")
            self.expand = _pointwise(width, hidden, "expand")
            self.kernel = self.add_weight(
                (3, 3, hidden // _GROUPS, hidden), he_normal(), name="grouped_kernel"
            )
            self.project = _pointwise(hidden, width, "project")
        self.built = True

    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if self.norm.uses_batch_statistics(training):
            hidden = self.expand(self.norm(x, training=training))
        else:
            # The kernel is far smaller than the input here, so the BatchNorm is folded into it.
            scale, shift = self.norm.scale_and_shift()
            kernel = scale[:, None] * tf.cast(self.expand.kernel, scale.dtype)
            hidden = pointwise_conv(x, kernel, self.expand(shift))
        return x + self.project(gelu(grouped_conv(gelu(hidden), self.kernel)))

    def timm_weights(self, checkpoint: TimmCheckpoint, prefix: str) -> Assignments:
        yield from checkpoint.batch_norm(self.norm, f"{prefix}.norm2")
        yield from self.expand.timm_weights(checkpoint, f"{prefix}.mlp.conv1")
        yield self.kernel, checkpoint.conv_kernel(f"{prefix}.mlp.conv2")
        yield from self.project.timm_weights(checkpoint, f"{prefix}.mlp.conv3")


class AttentionBlock(keras.layers.Layer):
    def __init__(self, width: int, heads: int, name: str) -> None:
        super().__init__(name=name)
        with keras.name_scope(name):
            self.norm1 = _batch_norm(width, "norm1")
            self.attn = SelfAttention(width, heads, bias=False, initializer=he_normal, name="attn")
            self.norm2 = _batch_norm(width, "norm2")
            self.expand = _pointwise(width, 4 * width, "expand")
            self.project = _pointwise(4 * width, width, "project")
        self.built = True

    def call(self, x: tf.Tensor, training: bool | None = None, pooled: bool = False) -> tf.Tensor:
        """With `pooled`, returns only the output's mean over the image, as [B, 1, 1, C]."""
        _, rows, columns, width = x.shape
        tokens = tf.reshape(self.norm1(x, training=training), [-1, rows * columns, width])
        x += tf.reshape(self.attn(tokens), [-1, rows, columns, width])
        hidden = gelu(self.expand(self.norm2(x, training=training)))
        if pooled:
            x, hidden = (tf.reduce_mean(each, [1, 2], keepdims=True) for each in (x, hidden))
        return x + self.project(hidden)

    def timm_weights(self, checkpoint: TimmCheckpoint, prefix: str) -> Assignments:
        yield from checkpoint.batch_norm(self.norm1, f"{prefix}.norm1")
        yield from self.attn.timm_weights(checkpoint, f"{prefix}.attn")
        yield from checkpoint.batch_norm(self.norm2, f"{prefix}.norm2")
        yield from self.expand.timm_weights(checkpoint, f"{prefix}.mlp.conv1")
        yield from self.project.timm_weights(checkpoint, f"{prefix}.mlp.conv3")


def _pointwise(inputs: int, outputs: int, name: str) -> Linear:
    return Linear(inputs, outputs, bias=False, initializer=he_normal(), name=name)

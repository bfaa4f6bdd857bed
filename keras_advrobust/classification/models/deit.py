"""DeiT (Touvron et al., 2021), without the distillation token."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.backbones.normalization import IMAGENET_MEAN, IMAGENET_STD
from keras_advrobust.backbones.timm_checkpoint import Assignments, TimmCheckpoint
from keras_advrobust.classification.models.layers import (
    Linear,
    PatchProjection,
    SelfAttention,
    gelu,
    resample_positions,
    small_normal,
)
from keras_advrobust.classification.models.network import AttentionNetwork, ImageSize
from keras_advrobust.errors import UserError
from keras_advrobust.layers import recomputed


@keras.saving.register_keras_serializable("keras_advrobust")
class DeiT(AttentionNetwork):
    """DeiT, by default DeiT-Tiny: float32 RGB [B, H, W, 3] in [0, 1] to logits [B, classes].

    Args:
        num_classes: The number of logits.
        image_size: One side or (height, width), multiples of `patch_size`.
        width: Channels of a token, a multiple of `heads`.
        depth: The number of transformer blocks.
        heads: The number of heads in each attention layer.
        patch_size: The side of the square that makes one token.
        mean: Subtracted from each input channel.
        std: Divides each input channel.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        image_size: ImageSize = 224,
        *,
        width: int = 192,
        depth: int = 12,
        heads: int = 3,
        patch_size: int = 16,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, image_size, patch_size, mean, std, **kwargs)
        if width % heads:
            raise UserError(f"Set DeiT's width ({width}) to a multiple of its heads ({heads}).")
        self.width, self.depth, self.heads, self.patch_size = width, depth, heads, patch_size
        self.grid = tuple(side // patch_size for side in self.image_size)
        self.patches = PatchProjection(3, width, patch_size, small_normal())
        self.class_token = self.add_weight(
            (1, 1, width), small_normal(), name="class_token", autocast=False
        )
        self.positions = self.add_weight(
            (1 + math.prod(self.grid), width), small_normal(), name="positions", autocast=False
        )
        self.blocks = [Block(width, heads, f"block{index}") for index in range(depth)]
        self.norm = LayerNorm(width, "norm")
        self.add_head(width)

    def features(self, normalized: tf.Tensor, training: bool | None) -> tf.Tensor:
        patches = tf.reshape(self.patches(normalized), [-1, math.prod(self.grid), self.width])
        class_tokens = tf.tile(self.class_token, [keras.ops.shape(patches)[0], 1, 1])
        tokens = tf.concat([class_tokens, patches], axis=1) + self.positions
        for block in self.blocks:
            # The head reads only the class token, so the last block need not compute the others.
            tokens = recomputed(block, tokens, first_only=block is self.blocks[-1])
        return self.norm(tokens[:, 0])

    def timm_weights(self, checkpoint: TimmCheckpoint) -> Assignments:
        yield from self.patches.timm_weights(checkpoint, "patch_embed.proj")
        yield self.class_token, checkpoint.tensor("cls_token")
        yield self.positions, self._timm_positions(checkpoint)
        for index, block in enumerate(self.blocks):
            yield from block.timm_weights(checkpoint, f"blocks.{index}")
        yield from self.norm.timm_weights(checkpoint, "norm")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "width": self.width,
            "depth": self.depth,
            "heads": self.heads,
            "patch_size": self.patch_size,
        }

    def _timm_positions(self, checkpoint: TimmCheckpoint) -> np.ndarray:
        class_position, patch_positions = np.split(checkpoint.tensor("pos_embed")[0], [1])
        count, width = patch_positions.shape
        side = math.isqrt(count)
        if side * side != count:
            raise UserError(
                f"The weights {checkpoint.source} have a distillation token or a grid that is not "
                "square. Name a plain DeiT, such as deit_tiny_patch16_224.fb_in1k."
            )
        grid = resample_positions(patch_positions.reshape(side, side, width), self.grid)
        return np.concatenate([class_position, grid.reshape(-1, width)])


class Block(keras.layers.Layer):
    def __init__(self, width: int, heads: int, name: str) -> None:
        super().__init__(name=name)
        with keras.name_scope(name):
            self.norm1 = LayerNorm(width, "norm1")
            self.attn = SelfAttention(
                width, heads, bias=True, initializer=small_normal, name="attn"
            )
            self.norm2 = LayerNorm(width, "norm2")
            self.fc1 = Linear(width, 4 * width, bias=True, initializer=small_normal(), name="fc1")
            self.fc2 = Linear(4 * width, width, bias=True, initializer=small_normal(), name="fc2")
        self.built = True

    def call(self, tokens: tf.Tensor, first_only: bool = False) -> tf.Tensor:
        attended = self.attn(self.norm1(tokens), first_only=first_only)
        tokens = attended + (tokens[:, :1] if first_only else tokens)
        return tokens + self.fc2(gelu(self.fc1(self.norm2(tokens))))

    def timm_weights(self, checkpoint: TimmCheckpoint, prefix: str) -> Assignments:
        for layer in self.norm1, self.attn, self.norm2:
            yield from layer.timm_weights(checkpoint, f"{prefix}.{layer.name}")
        for layer in self.fc1, self.fc2:
            yield from layer.timm_weights(checkpoint, f"{prefix}.mlp.{layer.name}")


class LayerNorm(keras.layers.Layer):
    def __init__(self, width: int, name: str) -> None:
        super().__init__(name=name)
        self.gamma = self.add_weight((width,), "ones", name="gamma", autocast=False)
        self.beta = self.add_weight((width,), "zeros", name="beta", autocast=False)
        self.built = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, tf.float32)  # its squares would overflow float16
        centred = x - tf.reduce_mean(x, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
        normalized = centred * tf.math.rsqrt(variance + 1e-6) * self.gamma + self.beta
        return tf.cast(normalized, self.compute_dtype)

    def timm_weights(self, checkpoint: TimmCheckpoint, prefix: str) -> Assignments:
        yield self.gamma, checkpoint.tensor(f"{prefix}.weight")
        yield self.beta, checkpoint.tensor(f"{prefix}.bias")

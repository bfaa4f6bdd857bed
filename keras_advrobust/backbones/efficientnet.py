"""EfficientNet as a feature extractor."""

import math
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.backbones.timm_checkpoint import Assignments, TimmCheckpoint
from keras_advrobust.errors import UserError
from keras_advrobust.layers import fused, recomputed, rng
from keras_advrobust.layers.conv import Conv, ConvNorm

# (repeats, kernel size, stride, expansion, output channels) of B0.
_STAGES = (
    (1, 3, 1, 1, 16),
    (2, 3, 2, 6, 24),
    (2, 5, 2, 6, 40),
    (3, 3, 2, 6, 80),
    (3, 5, 1, 6, 112),
    (4, 5, 2, 6, 192),
    (1, 3, 1, 6, 320),
)
_STEM_CHANNELS = 32
_FEATURE_STAGES = (2, 4, 6)


class EfficientNet(keras.layers.Layer):
    """Maps normalised images [B, H, W, 3] to features at strides 8, 16 and 32.

    Args:
        width: Multiplies B0's channels.
        depth: Multiplies B0's blocks per stage.
        drop_connect: Stochastic depth: the probability of skipping a block, near the last one.
        pytorch_style: Pad symmetrically and use a BatchNorm epsilon of 1e-5, which weights that
            were trained in PyTorch need.
    """

    def __init__(
        self,
        width: float,
        depth: float,
        drop_connect: float = 0.0,
        pytorch_style: bool = False,
        name: str = "backbone",
    ) -> None:
        super().__init__(name=name, autocast=False)  # float16 would round a perturbation away
        self.drop_connect = drop_connect
        style = {"symmetric_padding": pytorch_style, "epsilon": 1e-5 if pytorch_style else 1e-3}
        self.stage_lengths = tuple(math.ceil(depth * stage[0]) for stage in _STAGES)
        self.feature_channels = tuple(_scale_width(_STAGES[i][4], width) for i in _FEATURE_STAGES)
        channels = _scale_width(_STEM_CHANNELS, width)
        with keras.name_scope(name):
            self.stem = _conv_norm(3, channels, "stem", size=3, stride=2, **style)
            self.blocks: list[InvertedBottleneck] = []
            for length, stage in zip(self.stage_lengths, _STAGES, strict=True):
                _, size, stride, expansion, outputs = stage
                for repeat in range(length):
                    index = len(self.blocks)
                    block = InvertedBottleneck(
                        channels,
                        _scale_width(outputs, width),
                        size=size,
                        stride=1 if repeat else stride,
                        expansion=expansion,
                        name=f"block{index}",
                        **style,
                    )
                    self.blocks.append(block)
                    channels = _scale_width(outputs, width)
        self.built = True

    @property
    def early_layers(self) -> list[keras.Layer]:
        """The stem and the blocks that compute the features at stride 8."""
        return [self.stem, *self.blocks[: sum(self.stage_lengths[: _FEATURE_STAGES[0] + 1])]]

    def call(self, x: tf.Tensor, training: bool | None = None) -> list[tf.Tensor]:
        x = fused.swish(self.stem(x, training=training))
        outputs = []
        for block, scale in zip(self.blocks, self._drop_connect_scales(x, training), strict=True):
            x = recomputed(block, x, *scale, training=training)
            outputs.append(x)
        return [outputs[sum(self.stage_lengths[: stage + 1]) - 1] for stage in _FEATURE_STAGES]

    def timm_weights(self, checkpoint: TimmCheckpoint) -> Assignments:
        names = [
            f"blocks.{stage}.{repeat}"
            for stage, length in enumerate(self.stage_lengths)
            for repeat in range(length)
        ]
        # A deeper model of the same width holds every tensor that a shallower one asks for.
        if sum(name.endswith("conv_dw.weight") for name in checkpoint.tensors) != len(names):
            raise UserError(
                f"The weights {checkpoint.source} ({checkpoint.architecture}) are not those of an "
                f"EfficientNet with {len(names)} blocks. D0 takes B0's, D1 takes B1's, and so on."
            )
        yield from checkpoint.conv_norm(self.stem, "conv_stem", "bn1")
        for block, name in zip(self.blocks, names, strict=True):
            layers = {"conv_dw": block.depthwise, "conv_pw": block.project}
            if block.expand is not None:
                layers = {"conv_pw": block.expand, "conv_dw": block.depthwise}
                layers["conv_pwl"] = block.project
            for number, (conv_name, layer) in enumerate(layers.items(), start=1):
                yield from checkpoint.conv_norm(layer, f"{name}.{conv_name}", f"{name}.bn{number}")
            yield from checkpoint.conv(block.squeeze, f"{name}.se.conv_reduce")
            yield from checkpoint.conv(block.excite, f"{name}.se.conv_expand")

    def _drop_connect_scales(self, x: tf.Tensor, training: bool | None) -> list[list[tf.Tensor]]:
        """Lists for each block the scale [B, 1, 1, 1] of its residual branch, or nothing."""
        count = len(self.blocks)
        if not (training and self.drop_connect):
            return [[]] * count
        keep_probabilities = 1 - self.drop_connect * tf.range(count, dtype=tf.float32) / count
        kept = rng.layer_uniform(keras.ops.shape(x)[0], count) < keep_probabilities
        scales = tf.where(kept, 1 / keep_probabilities, 0.0)[:, None, None]
        return [[scale] for scale in tf.split(scales, count, -1)]


class InvertedBottleneck(keras.layers.Layer):
    """The MBConv block: expansion, depthwise convolution, squeeze-and-excitation, projection."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        size: int,
        stride: int,
        expansion: int,
        name: str,
        **style: Any,
    ) -> None:
        super().__init__(name=name)
        hidden, squeezed = inputs * expansion, max(1, inputs // 4)
        with keras.name_scope(name):
            self.expand = _conv_norm(inputs, hidden, "expand", **style) if expansion > 1 else None
            self.depthwise = _conv_norm(hidden, None, "depthwise", size, stride=stride, **style)
            self.squeeze, self.excite = (
                Conv(fan_in, fan_out, bias=0.0, initializer=_initializer(1, fan_out), name=role)
                for role, fan_in, fan_out in [
                    ("squeeze", hidden, squeezed),
                    ("excite", squeezed, hidden),
                ]
            )
            self.project = _conv_norm(hidden, outputs, "project", **style)
        self.residual = stride == 1 and inputs == outputs
        self.built = True

    def call(
        self, inputs: tf.Tensor, scale: tf.Tensor | None = None, training: bool | None = None
    ) -> tf.Tensor:
        x = inputs
        if self.expand is not None:
            x = fused.swish(self.expand(x, training=training))
        x, mean = fused.swish_and_mean(self.depthwise(x, training=training))
        gate = tf.sigmoid(self.excite(fused.swish(self.squeeze(mean))))
        x = self.project(x * gate, training=training)
        if not self.residual:
            return x
        return inputs + (x if scale is None else x * scale)


def is_pytorch_style(checkpoint: TimmCheckpoint) -> bool:
    """Whether the weights were trained in PyTorch. timm prefixes TensorFlow ports with "tf_"."""
    return not checkpoint.architecture.startswith("tf_")


def _scale_width(channels: int, width: float) -> int:
    """Scales by `width` and rounds to a multiple of 8, but never down by more than a tenth."""
    rounded = max(8, int(channels * width + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * channels * width else rounded


def _initializer(size: int, outputs: int) -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=math.sqrt(2 / (size * size * outputs)))


def _conv_norm(
    inputs: int, outputs: int | None, name: str, size: int = 1, **options: Any
) -> ConvNorm:
    initializer = _initializer(size, outputs or 1)
    return ConvNorm(inputs, outputs, name=name, size=size, initializer=initializer, **options)

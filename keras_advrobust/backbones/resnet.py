"""ResNet with bottleneck blocks, as a feature extractor."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.backbones.timm_checkpoint import Assignments, TimmCheckpoint
from keras_advrobust.errors import UserError
from keras_advrobust.layers import recomputed
from keras_advrobust.layers.conv import ConvNorm

NORM_SETTINGS: dict[str, Any] = {"epsilon": 1e-4, "momentum": 0.997}
"""The BatchNorm settings of Google's RetinaNet."""

_EXPANSION = 4


class ResNet(keras.layers.Layer):
    """Maps normalised images [B, H, W, 3] to features at strides 8, 16 and 32.

    Args:
        stage_lengths: The blocks in each of the four stages.
        width: The stem's channels.
        pytorch_style: Pad the max-pooling symmetrically and use a BatchNorm epsilon of 1e-5,
            which weights that were trained in PyTorch need.
    """

    def __init__(
        self,
        stage_lengths: Sequence[int],
        width: int = 64,
        pytorch_style: bool = False,
        name: str = "backbone",
    ) -> None:
        super().__init__(name=name, autocast=False)  # float16 would round a perturbation away
        self.stage_lengths = tuple(stage_lengths)
        self.pytorch_style = pytorch_style
        self.feature_channels = tuple(_EXPANSION * width * 2**stage for stage in (1, 2, 3))
        norm = NORM_SETTINGS | ({"epsilon": 1e-5} if pytorch_style else {})
        with keras.name_scope(name):
            self.stem = _conv_norm(3, width, "stem", size=7, stride=2, **norm)
            self.blocks: list[Bottleneck] = []
            channels = width
            for stage, length in enumerate(stage_lengths):
                for repeat in range(length):
                    hidden, stride = width * 2**stage, 2 if stage and not repeat else 1
                    block = Bottleneck(channels, hidden, stride, f"block{len(self.blocks)}", **norm)
                    self.blocks.append(block)
                    channels = _EXPANSION * hidden
        self.built = True

    @property
    def early_layers(self) -> list[keras.Layer]:
        """The stem and the first stage, which have a hundredth of the weights."""
        return [self.stem, *self.blocks[: self.stage_lengths[0]]]

    def call(self, x: tf.Tensor, training: bool | None = None) -> list[tf.Tensor]:
        x, padding = tf.nn.relu(self.stem(x, training=training)), "SAME"
        if self.pytorch_style:  # after a ReLU, padding with zeros cannot change a maximum
            x, padding = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), "VALID"
        x = tf.nn.max_pool2d(x, 3, 2, padding)
        outputs = []
        for block in self.blocks:
            x = recomputed(block, x, training=training)
            outputs.append(x)
        return [outputs[end - 1] for end in itertools.accumulate(self.stage_lengths)][1:]

    def timm_weights(self, checkpoint: TimmCheckpoint) -> Assignments:
        # Check the name, because SE-ResNet and others hold every tensor of a plain ResNet.
        architecture = f"resnet{3 * len(self.blocks) + 2}"
        if checkpoint.architecture != architecture:
            raise UserError(
                f"The weights {checkpoint.source} are a {checkpoint.architecture}'s. "
                f"Set `backbone_weights` to a {architecture}'s."
            )
        names = [
            f"layer{stage}.{repeat}"
            for stage, length in enumerate(self.stage_lengths, start=1)
            for repeat in range(length)
        ]
        yield from checkpoint.conv_norm(self.stem, "conv1", "bn1")
        for block, name in zip(self.blocks, names, strict=True):
            for number, layer in enumerate([block.reduce, block.spatial, block.expand], start=1):
                yield from checkpoint.conv_norm(layer, f"{name}.conv{number}", f"{name}.bn{number}")
            if block.shortcut is not None:
                prefix = f"{name}.downsample"
                yield from checkpoint.conv_norm(block.shortcut, f"{prefix}.0", f"{prefix}.1")


class Bottleneck(keras.layers.Layer):
    """A residual block that strides in its 3×3 convolution. Its last gamma starts at zero."""

    def __init__(self, inputs: int, hidden: int, stride: int, name: str, **norm: float) -> None:
        super().__init__(name=name)
        outputs = _EXPANSION * hidden
        with keras.name_scope(name):
            self.reduce = _conv_norm(inputs, hidden, "reduce", **norm)
            self.spatial = _conv_norm(hidden, hidden, "spatial", size=3, stride=stride, **norm)
            self.expand = _conv_norm(hidden, outputs, "expand", gamma="zeros", **norm)
            self.shortcut = None
            if inputs != outputs:
                self.shortcut = _conv_norm(inputs, outputs, "shortcut", stride=stride, **norm)
        self.built = True

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        x = tf.nn.relu(self.reduce(inputs, training=training))
        x = self.expand(tf.nn.relu(self.spatial(x, training=training)), training=training)
        if self.shortcut is not None:
            inputs = self.shortcut(inputs, training=training)
        return tf.nn.relu(inputs + x)


def _conv_norm(inputs: int, outputs: int, name: str, **options: Any) -> ConvNorm:
    initializer = keras.initializers.VarianceScaling()
    return ConvNorm(
        inputs, outputs, name=name, initializer=initializer, symmetric_padding=True, **options
    )

"""Loads timm's ImageNet weights into `EfficientNet`."""

from collections.abc import Iterator

import keras
import numpy as np

from keras_advrobust.backbones.efficientnet import EfficientNet
from keras_advrobust.backbones.timm_checkpoint import TimmCheckpoint
from keras_advrobust.errors import UserError
from keras_advrobust.layers.conv import Conv, ConvNorm

Pairs = Iterator[tuple[keras.Variable, np.ndarray]]


def is_pytorch_style(checkpoint: TimmCheckpoint) -> bool:
    """timm marks the weights that it ported from TensorFlow by their name."""
    return not checkpoint.architecture.startswith("tf_")


def load_timm_weights(backbone: EfficientNet, checkpoint: TimmCheckpoint) -> None:
    def conv(layer: Conv, name: str) -> Pairs:
        axes = (2, 3, 0, 1) if layer.depthwise else (2, 3, 1, 0)
        yield layer.kernel, checkpoint.tensor(f"{name}.weight").transpose(axes)
        if layer.bias is not None:
            yield layer.bias, checkpoint.tensor(f"{name}.bias")

    def conv_norm(layer: ConvNorm, conv_name: str, norm_name: str) -> Pairs:
        yield from conv(layer.conv, conv_name)
        yield from checkpoint.batch_norm(layer.norm, norm_name)

    names = [
        f"blocks.{stage}.{repeat}"
        for stage, length in enumerate(backbone.stage_lengths)
        for repeat in range(length)
    ]
    # A deeper model of the same width holds every tensor that a shallower one asks for.
    if sum(name.endswith("conv_dw.weight") for name in checkpoint.tensors) != len(names):
        raise UserError(
            f"The weights {checkpoint.source} ({checkpoint.architecture}) are not those of an "
            f"EfficientNet with {len(names)} blocks. D0 takes B0's, D1 takes B1's, and so on."
        )
    pairs = list(conv_norm(backbone.stem, "conv_stem", "bn1"))
    for block, name in zip(backbone.blocks, names, strict=True):
        layers = {"conv_dw": block.depthwise, "conv_pw": block.project}
        if block.expand is not None:
            layers = {"conv_pw": block.expand, "conv_dw": block.depthwise}
            layers["conv_pwl"] = block.project
        for number, (conv_name, layer) in enumerate(layers.items(), start=1):
            pairs += conv_norm(layer, f"{name}.{conv_name}", f"{name}.bn{number}")
        pairs += conv(block.squeeze, f"{name}.se.conv_reduce")
        pairs += conv(block.excite, f"{name}.se.conv_expand")
    checkpoint.assign(pairs)

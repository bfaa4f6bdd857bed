"""Loads timm's ImageNet weights into `EfficientNet`."""

import functools

from keras_advrobust.backbones.conv_weights import conv_norm_pairs, conv_pairs
from keras_advrobust.backbones.efficientnet import EfficientNet
from keras_advrobust.backbones.timm_checkpoint import TimmCheckpoint
from keras_advrobust.errors import UserError


def is_pytorch_style(checkpoint: TimmCheckpoint) -> bool:
    """timm marks the weights that it ported from TensorFlow by their name."""
    return not checkpoint.architecture.startswith("tf_")


def load_efficientnet(backbone: EfficientNet, checkpoint: TimmCheckpoint) -> None:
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
    conv_norm = functools.partial(conv_norm_pairs, checkpoint)
    pairs = list(conv_norm(backbone.stem, "conv_stem", "bn1"))
    for block, name in zip(backbone.blocks, names, strict=True):
        layers = {"conv_dw": block.depthwise, "conv_pw": block.project}
        if block.expand is not None:
            layers = {"conv_pw": block.expand, "conv_dw": block.depthwise}
            layers["conv_pwl"] = block.project
        for number, (conv_name, layer) in enumerate(layers.items(), start=1):
            pairs += conv_norm(layer, f"{name}.{conv_name}", f"{name}.bn{number}")
        pairs += conv_pairs(checkpoint, block.squeeze, f"{name}.se.conv_reduce")
        pairs += conv_pairs(checkpoint, block.excite, f"{name}.se.conv_expand")
    checkpoint.assign(pairs)

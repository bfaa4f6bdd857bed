"""Loads timm's ImageNet weights into `ResNet`."""

import functools

from keras_advrobust.backbones.conv_weights import conv_norm_pairs
from keras_advrobust.backbones.resnet import ResNet
from keras_advrobust.backbones.timm_checkpoint import TimmCheckpoint
from keras_advrobust.errors import UserError


def load_resnet(backbone: ResNet, checkpoint: TimmCheckpoint) -> None:
    # By name, as SE-ResNet and others hold every tensor that a plain ResNet asks for.
    architecture = f"resnet{3 * len(backbone.blocks) + 2}"
    if checkpoint.architecture != architecture:
        raise UserError(
            f"The weights {checkpoint.source} are a {checkpoint.architecture}'s. "
            f"Set BACKBONE_WEIGHTS to a {architecture}'s."
        )
    names = [
        f"layer{stage}.{repeat}"
        for stage, length in enumerate(backbone.stage_lengths, start=1)
        for repeat in range(length)
    ]
    conv_norm = functools.partial(conv_norm_pairs, checkpoint)
    pairs = list(conv_norm(backbone.stem, "conv1", "bn1"))
    for block, name in zip(backbone.blocks, names, strict=True):
        for number, layer in enumerate([block.reduce, block.spatial, block.expand], start=1):
            pairs += conv_norm(layer, f"{name}.conv{number}", f"{name}.bn{number}")
        if block.shortcut is not None:
            prefix = f"{name}.downsample"
            pairs += conv_norm(block.shortcut, f"{prefix}.0", f"{prefix}.1")
    checkpoint.assign(pairs)

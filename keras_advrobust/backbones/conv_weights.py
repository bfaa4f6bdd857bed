"""Pairs the weights of convolutions with their values in a timm checkpoint."""

from collections.abc import Iterator

import keras
import numpy as np

from keras_advrobust.backbones.timm_checkpoint import TimmCheckpoint
from keras_advrobust.layers.conv import Conv, ConvNorm

Pairs = Iterator[tuple[keras.Variable, np.ndarray]]


def conv_pairs(checkpoint: TimmCheckpoint, layer: Conv, name: str) -> Pairs:
    axes = (2, 3, 0, 1) if layer.depthwise else (2, 3, 1, 0)
    yield layer.kernel, checkpoint.tensor(f"{name}.weight").transpose(axes)
    if layer.bias is not None:
        yield layer.bias, checkpoint.tensor(f"{name}.bias")


def conv_norm_pairs(checkpoint: TimmCheckpoint, layer: ConvNorm, conv: str, norm: str) -> Pairs:
    yield from conv_pairs(checkpoint, layer.conv, conv)
    yield from checkpoint.batch_norm(layer.norm, norm)

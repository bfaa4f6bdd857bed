"""Reads timm's ImageNet weights from the Hugging Face Hub or a folder, without PyTorch."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import huggingface_hub
import keras
import numpy as np
import safetensors
import safetensors.numpy

from keras_advrobust.errors import UserError
from keras_advrobust.layers.conv import Conv, ConvNorm

WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.json"

Assignments = Iterator[tuple[keras.Variable, np.ndarray]]
"""Variables, each with the value that a checkpoint holds for it."""


@dataclasses.dataclass
class TimmCheckpoint:
    """A timm model's tensors, under PyTorch's names and in its axis order."""

    source: str
    architecture: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    tensors: dict[str, np.ndarray]

    @classmethod
    def open(cls, source: str) -> "TimmCheckpoint":
        """`source` is a folder with model.safetensors and config.json, or a timm name."""
        config_path, weights_path = (_locate(source, name) for name in (CONFIG_FILE, WEIGHTS_FILE))
        try:
            config = json.loads(config_path.read_bytes())
            preprocessing = config["pretrained_cfg"]
            return cls(
                source,
                config["architecture"],
                tuple(preprocessing["mean"]),
                tuple(preprocessing["std"]),
                safetensors.numpy.load_file(weights_path),
            )
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise UserError(
                f"Cannot read the timm weights in {source}: {error}. "
                f"The folder needs timm's {WEIGHTS_FILE} and {CONFIG_FILE}."
            ) from error

    def tensor(self, name: str) -> np.ndarray:
        if name not in self.tensors:
            raise self._mismatch(f"they have no {name}")
        return self.tensors[name]

    def conv_kernel(self, prefix: str) -> np.ndarray:
        """Returns a convolution's kernel as [height, width, inputs, outputs]."""
        return self.tensor(f"{prefix}.weight").transpose(2, 3, 1, 0)

    def conv(self, layer: Conv, prefix: str) -> Assignments:
        kernel = self.conv_kernel(prefix)
        yield layer.kernel, kernel.swapaxes(2, 3) if layer.depthwise else kernel
        if layer.bias is not None:
            yield layer.bias, self.tensor(f"{prefix}.bias")

    def batch_norm(self, norm: keras.Layer, prefix: str) -> Assignments:
        names = "weight", "bias", "running_mean", "running_var"
        for variable, name in zip(norm.weights, names, strict=True):
            yield variable, self.tensor(f"{prefix}.{name}")

    def conv_norm(self, layer: ConvNorm, conv_prefix: str, norm_prefix: str) -> Assignments:
        yield from self.conv(layer.conv, conv_prefix)
        yield from self.batch_norm(layer.norm, norm_prefix)

    def assign(self, pairs: Iterable[tuple[keras.Variable, np.ndarray]]) -> None:
        """Sets each variable to its value, or none of them if a shape is wrong."""
        pairs = list(pairs)
        for variable, value in pairs:
            if tuple(variable.shape) != value.shape:
                raise self._mismatch(f"{variable.path} is {variable.shape}, not {value.shape}")
        for variable, value in pairs:
            variable.assign(value)

    def _mismatch(self, detail: str) -> UserError:
        return UserError(
            f"The weights {self.source} ({self.architecture}) do not fit this network: {detail}. "
            "Name weights of the same architecture and size."
        )


def _locate(source: str, file_name: str) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / file_name
    repository = source if "/" in source else f"timm/{source}"
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file_name))
    except Exception as error:  # the client's errors share no base class
        raise UserError(
            f"The weights '{source}' are not a folder and could not be downloaded from "
            f"huggingface.co ({type(error).__name__}). Check the name and the connection, or set "
            f"`backbone_weights` to a folder with {WEIGHTS_FILE} and {CONFIG_FILE}, "
            "or to None to train from scratch."
        ) from error

"""Loads checkpoints in the layout of Google's EfficientDet releases."""

import re
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.detection.models.bifpn import NODES
from keras_advrobust.detection.models.efficientdet import EfficientDet
from keras_advrobust.detection.models.fpn import LEVELS
from keras_advrobust.errors import UserError
from keras_advrobust.io import archives
from keras_advrobust.layers import SplitBatchNormalization
from keras_advrobust.layers.conv import Conv, ConvNorm
from keras_advrobust.utils.files import scratch_folder

_Names = Iterator[tuple[keras.Variable, list[str]]]

_EMA_SUFFIX = "/ExponentialMovingAverage"
_NORM = "tpu_batch_normalization"
_CLASS_BIAS = "class_net/class-predict/bias"
_BOX_BIAS = "box_net/box-predict/bias"
_TRAINING_STATE = re.compile(r"(^global_step|/Momentum)$")


class GoogleCheckpoint:
    """A checkpoint's tensors, read at once. EMA weights replace the raw ones where stored.

    Args:
        path: A release archive (.tar.gz), its unpacked folder, or a checkpoint prefix.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors = _read(path)
        if _CLASS_BIAS not in self.tensors or _BOX_BIAS not in self.tensors:
            raise UserError(f"{path} is not a checkpoint of Google's EfficientDet.")
        anchors_per_location = self.tensors[_BOX_BIAS].size // 4
        self.num_classes = self.tensors[_CLASS_BIAS].size // anchors_per_location

    def load_into(self, network: EfficientDet) -> list[str]:
        """Sets every weight of `network`, and returns the names of the tensors left unused."""
        backbone = next((n.split("/")[0] for n in self.tensors if "/stem/" in n), "backbone")
        unused = {name for name in self.tensors if not _TRAINING_STATE.search(name)}
        for variable, names in _variable_names(network, backbone):
            if not self.tensors.keys() >= set(names):
                raise self._mismatch(network, backbone, f"it lacks {names[-1]}")
            parts = [self.tensors[name] for name in names]
            value = np.stack(parts) if len(parts) > 1 else parts[0]
            if np.shape(value) != tuple(variable.shape):
                raise self._mismatch(network, backbone, f"{names[0]} is {np.shape(value)}")
            variable.assign(value)
            unused -= set(names)
        return sorted(unused)

    def _mismatch(self, network: EfficientDet, backbone: str, detail: str) -> UserError:
        return UserError(
            f"{self.path} does not fit EfficientDet {network.variant}: {detail}. "
            f"Its backbone is {backbone}; use the config of the same size."
        )


def _read(path: Path) -> dict[str, np.ndarray]:
    if archives.is_archive(path):
        with scratch_folder() as folder:
            archives.unpack(path, folder)
            return _read_prefix(_find_prefix(folder, path), path)
    return _read_prefix(_find_prefix(path, path), path)


def _find_prefix(location: Path, given: Path) -> Path:
    if location.is_dir():
        indexes = list(location.rglob("*.index"))
    else:
        candidates = location, location.with_name(f"{location.name}.index")
        indexes = [path for path in candidates if path.suffix == ".index" and path.is_file()]
    if not indexes:
        raise UserError(
            f"There is no checkpoint at {given}. Give a release's .tar.gz, its unpacked folder or "
            "a checkpoint's .index file. `init_from` also takes a run folder."
        )
    if len(indexes) > 1:
        raise UserError(f"{given} holds {len(indexes)} checkpoints. Give one's .index file.")
    return indexes[0].with_suffix("")


def _read_prefix(prefix: Path, given: Path) -> dict[str, np.ndarray]:
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        stored = reader.get_variable_to_shape_map()
        return {
            name: reader.get_tensor(name + _EMA_SUFFIX if name + _EMA_SUFFIX in stored else name)
            for name in {name.removesuffix(_EMA_SUFFIX) for name in stored}
        }
    except (tf.errors.OpError, IndexError, RuntimeError) as error:
        raise UserError(f"The checkpoint {given} is damaged or incomplete.") from error


def _variable_names(network: EfficientDet, backbone: str) -> _Names:
    """Yields each variable with its name in the checkpoint, or the names of its scalar parts."""
    stem = f"{backbone}/stem"
    yield from _conv_norm(network.backbone.stem, f"{stem}/conv2d", f"{stem}/{_NORM}")
    for index, block in enumerate(network.backbone.blocks):
        scope = f"{backbone}/blocks_{index}"
        layers = {"depthwise_conv2d": block.depthwise, "conv2d": block.project}
        if block.expand is not None:
            layers = {"conv2d": block.expand, "depthwise_conv2d": block.depthwise}
            layers["conv2d_1"] = block.project
        for number, (name, layer) in enumerate(layers.items()):
            yield from _conv_norm(layer, f"{scope}/{name}", f"{scope}/{_numbered(_NORM, number)}")
        yield from _conv(block.squeeze, f"{scope}/se/conv2d")
        yield from _conv(block.excite, f"{scope}/se/conv2d_1")

    yield from _conv_norm(network.pyramid.p6_projection, "resample_p6/conv2d", "resample_p6/bn")
    for index, node in enumerate(network.pyramid.nodes):
        cell, number = divmod(index, len(NODES))
        scope, new_id = f"fpn_cells/cell_{cell}/fnode{number}", number + len(LEVELS)
        sources = NODES[number][1]
        if node.projection is not None:
            edge = f"{scope}/resample_0_{sources[0]}_{new_id}"
            yield from _conv_norm(node.projection, f"{edge}/conv2d", f"{edge}/bn")
        if node.fusion_weights is not None:
            slots = range(len(sources))
            yield node.fusion_weights, [f"{scope}/{_numbered('WSM', slot)}" for slot in slots]
        scope += f"/op_after_combine{new_id}"
        yield from _separable(node.depthwise, node.pointwise.conv, f"{scope}/conv")
        yield from _norm(node.pointwise.norm, f"{scope}/bn")

    for head, scope in (network.class_head, "class_net/class"), (network.box_head, "box_net/box"):
        for index, head_block in enumerate(head.blocks):
            yield from _separable(head_block.depthwise, head_block.pointwise, f"{scope}-{index}")
            for level, norm in zip(LEVELS, head_block.norms, strict=True):
                yield from _norm(norm, f"{scope}-{index}-bn-{level}")
        yield from _separable(head.depthwise, head.projection, f"{scope}-predict")


def _numbered(name: str, number: int) -> str:
    return f"{name}_{number}" if number else name


def _conv(conv: Conv, scope: str, kernel: str = "kernel") -> _Names:
    yield conv.kernel, [f"{scope}/{'depthwise_kernel' if conv.depthwise else kernel}"]
    if conv.bias is not None:
        yield conv.bias, [f"{scope}/bias"]


def _separable(depthwise: Conv, pointwise: Conv, scope: str) -> _Names:
    yield from _conv(depthwise, scope)
    yield from _conv(pointwise, scope, "pointwise_kernel")


def _norm(norm: SplitBatchNormalization, scope: str) -> _Names:
    for variable in norm.weights:
        yield variable, [f"{scope}/{variable.name}"]


def _conv_norm(layer: ConvNorm, conv_scope: str, norm_scope: str) -> _Names:
    yield from _conv(layer.conv, conv_scope)
    yield from _norm(layer.norm, norm_scope)

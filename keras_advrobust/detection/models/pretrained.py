"""Networks that start from ImageNet weights, another run, or one of Google's checkpoints."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from keras_advrobust.backbones.efficientnet import is_pytorch_style
from keras_advrobust.backbones.normalization import NORMALIZATIONS
from keras_advrobust.backbones.timm_checkpoint import TimmCheckpoint
from keras_advrobust.detection.coco_classes import COCO_CHANNELS
from keras_advrobust.detection.models.efficientdet import EfficientDet
from keras_advrobust.detection.models.google_checkpoint import GoogleCheckpoint
from keras_advrobust.detection.models.network import DetectionNetwork
from keras_advrobust.detection.predictor import Detector
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.utils.terminal import log

MakeNetwork = Callable[..., DetectionNetwork]


def from_imagenet(
    num_classes: int, weights: str, make_network: MakeNetwork = EfficientDet
) -> DetectionNetwork:
    """Builds a detector whose backbone has timm's ImageNet weights, and their input normalisation.

    Args:
        num_classes: The number of object classes.
        weights: A timm model name, or a folder with model.safetensors and config.json.
        make_network: The detector's class, or a function that takes its arguments.
    """
    checkpoint = TimmCheckpoint.open(weights)
    for name, known in NORMALIZATIONS.items():
        if np.allclose([known.mean, known.std], [checkpoint.mean, checkpoint.std]):
            style = is_pytorch_style(checkpoint)
            network = make_network(num_classes, normalization=name, pytorch_style=style)
            network.load_backbone(checkpoint)
            return network
    raise UserError(f"The weights {weights} use an unknown normalisation: mean {checkpoint.mean}.")


def from_google_checkpoint(
    path: Path,
    normalization: str | None,
    image_size: tuple[int, int],
    make_network: MakeNetwork = EfficientDet,
    class_names: Sequence[str] | None = None,
) -> Detector:
    """Loads a detector from Google's checkpoint. Class ids start at 1; 90 classes mean COCO."""
    checkpoint = GoogleCheckpoint(path)
    if normalization is None:
        raise UserError(
            f"{path} does not record its normalisation. Set DetectionTask.checkpoint_normalization "
            "to 'advprop' for Det-AdvProp weights, or to 'imagenet' for vanilla ones."
        )
    count = checkpoint.num_classes
    if class_names is None:
        numbers = [str(number) for number in range(1, count + 1)]
        class_names = COCO_CHANNELS if count == len(COCO_CHANNELS) else numbers
    if len(set(class_names)) != count or len(class_names) != count:
        raise UserError(f"{path} has {count} classes, so it needs {count} different names.")
    network = make_network(count, normalization=normalization, pytorch_style=False)
    if not isinstance(network, EfficientDet):
        raise UserError(f"{path} holds an EfficientDet. Use an EfficientDet config of its size.")
    network.antialias = network.standardize = False  # Google's models were trained without them
    if unused := checkpoint.load_into(network):
        log.info(f"Skipped {len(unused)} tensors that the detector lacks: {first_few(unused)}.")
    return Detector(network, dict(enumerate(class_names, start=1)), image_size)


def with_new_classes(
    source: Detector,
    class_names: Sequence[str],
    make_network: MakeNetwork = EfficientDet,
    keep_anchors: bool = False,
) -> DetectionNetwork:
    """Copies a detector's network, and re-initialises only the outputs for new classes.

    The new network's anchors must equal the source's. `keep_anchors` copies them.
    """
    old = source.network
    if keep_anchors:
        anchors = {"anchor_scale": old.anchor_scale, "anchor_ratios": old.anchor_ratios}
        make_network = functools.partial(make_network, **anchors)
    network = make_network(
        len(class_names), normalization=old.normalization, pytorch_style=old.pytorch_style
    )
    network.antialias |= old.antialias
    network.standardize |= old.standardize
    kind = type(old).__name__
    if type(network) is not type(old):
        raise UserError(
            f"The model in `init_from` needs `make_network` to be {kind} (@{kind} in gin)."
        )
    for setting in "variant", "anchor_scale", "anchor_ratios":
        if getattr(network, setting) != getattr(old, setting):
            raise UserError(
                f"The model in `init_from` needs {kind}.{setting} = {getattr(old, setting)!r}."
            )
    old_index = {name: index for index, name in enumerate(source.classes.values())}
    kept = {i: old_index[name] for i, name in enumerate(class_names) if name in old_index}
    class_output = {id(weight) for weight in network.class_head.projection.weights}
    for weight, old_weight in zip(network.weights, old.weights, strict=True):
        value = old_weight.numpy()
        if id(weight) in class_output:
            fresh = weight.numpy().reshape(-1, network.num_classes)
            fresh[:, list(kept)] = value.reshape(-1, old.num_classes)[:, list(kept.values())]
            value = fresh.reshape(weight.shape)
        weight.assign(value)
    if new := [name for name in class_names if name not in old_index]:
        log.info(
            f"Re-initialised the class output for {len(new)} new classes ({first_few(new)}). "
            "Every other weight is loaded."
        )
    return network

"""The steps that the benchmark times, built as training and export build them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.attacks import PGD, AutoAttack
from keras_advrobust.classification import CAP, DeiT, Visformer
from keras_advrobust.cli import config
from keras_advrobust.detection import (
    Detector,
    EfficientDet,
    RetinaNet,
    assign_targets,
    training_batches,
)
from keras_advrobust.detection.data.datasets import open_for_evaluation
from keras_advrobust.detection.models.efficientdet import VARIANTS
from keras_advrobust.detection.models.network import DetectionNetwork
from keras_advrobust.errors import UserError
from keras_advrobust.layers import split_norms
from keras_advrobust.layers.precision import set_precision
from keras_advrobust.layers.split_batch_norm import with_all_branches
from keras_advrobust.serving.saved_model import write_saved_model
from keras_advrobust.step import TrainingStep
from keras_advrobust.training import Execution, Optimization
from keras_advrobust.training.state import Phase, TrainingState
from keras_advrobust.utils.files import scratch_folder
from keras_advrobust.utils.timing import Step

_CLASSIFIERS = {"visformer": Visformer, "deit": DeiT}
_RETINANET_SIDE = 640
_INPUT_IMAGES = 256  # far more than are prefetched


@dataclasses.dataclass(frozen=True)
class Settings:
    model: str | None
    data: str | None
    batch: int
    classes: int
    size: int | None
    execution: Execution

    def required_data(self) -> Path:
        if not self.data:
            raise UserError("This workload needs --data. See --help.")
        return Path(self.data)


@dataclasses.dataclass(frozen=True)
class TrainingWorkload:
    state: TrainingState
    batch: tuple

    def __call__(self) -> dict[str, float]:
        return {"loss": float(self.state.take_step(self.batch)["loss"])}


def _detector(settings: Settings, gin_files: Sequence[str] = ("d0_vanilla",)) -> Detector:
    """Parses the configs, and builds a detector that preprocesses images as they say."""
    config.parse(gin_files, [])
    network: DetectionNetwork
    if settings.model == "retinanet":
        network, default_side = RetinaNet(settings.classes), _RETINANET_SIDE
    else:
        network = EfficientDet(settings.classes, settings.model or "d0")
        default_side = VARIANTS[network.variant].image_size
    for option in "antialias", "standardize":
        setattr(network, option, bool(config.setting(f"EfficientDet.{option}")))
    side = settings.size or default_side
    return Detector(network, {i: str(i) for i in range(settings.classes)}, (side, side))


def _detection_training(
    gin_files: list[str], settings: Settings, is_pretrained: bool = False
) -> TrainingWorkload:
    """The method and the optimizer come from the configs, and all else from `settings`."""
    detector = _detector(settings, gin_files)
    for norm in split_norms(detector.network.backbone):
        norm.frozen_statistics = is_pretrained
    boxes = tf.constant([[50.0, 60, 200, 300], [300, 300, 400, 380]]) * detector.image_size[0] / 512
    anchors = detector.network.anchors(detector.image_size)
    targets = assign_targets(anchors, boxes, tf.zeros(2, tf.int32))
    images = tf.random.uniform([settings.batch, *detector.image_size, 3])
    data = images, tf.nest.map_structure(lambda x: tf.stack([x] * settings.batch), targets)
    model = config.CONFIGURABLES["DetAdvProp"](detector.network)
    pretrained = with_all_branches(detector.network.backbone) if is_pretrained else []
    return _training_step(model, config.CONFIGURABLES["Optimization"](), data, settings, pretrained)


def _training_step(
    model: TrainingStep,
    optimization: Optimization,
    data: tuple,
    settings: Settings,
    pretrained: Sequence[keras.Variable] = (),
) -> TrainingWorkload:
    optimizer = optimization.build(settings.batch, 10_000, 1000, pretrained)
    set_precision(model.network, settings.execution.precision)
    phases = [Phase(model.name, model, optimizer, 10_000)]
    return TrainingWorkload(TrainingState(phases, execution=settings.execution), data)


def _detect(settings: Settings) -> Step:
    detector = _detector(settings)
    detector.score_threshold = 0.0  # or an untrained network would leave no boxes to suppress
    with scratch_folder() as folder:
        write_saved_model(detector.network, detector.signatures(), folder)
        exported = tf.saved_model.load(str(folder))
    shape = [settings.batch, *detector.image_size, 3]
    pixels = tf.cast(tf.random.uniform(shape, 0, 256), tf.uint8)
    return lambda: {"boxes": int(exported.signatures["pixels"](pixels)["num_detections"][0])}


def _input(gin_files: list[str], settings: Settings) -> Step:
    dataset = open_for_evaluation(settings.required_data(), "val")
    detector = _detector(settings, gin_files)
    batches = iter(
        training_batches(
            dataset,
            detector.network,
            detector.image_size,
            settings.batch,
            config.CONFIGURABLES["Augmentation"](),
            anchors_per_box=config.setting("DetectionTask.anchors_per_box") or 1,
        )
    )
    starts = range(0, _INPUT_IMAGES, settings.batch)
    return lambda: {"images": sum(len(next(batches)[0]) for _ in starts)}


def _classifier(settings: Settings) -> tuple[keras.Model, tuple]:
    network_class = _CLASSIFIERS.get((settings.model or "visformer").split("_")[0])
    if network_class is None:
        choices = ", ".join(_CLASSIFIERS)
        raise UserError(f"There is no classifier '{settings.model}', only {choices}.")
    network = network_class(2, settings.size or 224)
    images = tf.random.uniform([settings.batch, *network.image_size, 3])
    return network, (images, tf.range(settings.batch) % 2)


def _cap(settings: Settings) -> TrainingWorkload:
    network, data = _classifier(settings)
    adamw = Optimization("adam", 1e-4, settings.batch, decoupled_weight_decay=1e-4)
    return _training_step(CAP(network), adamw, data, settings)


def _pgd(settings: Settings) -> Step:
    network, (images, _) = _classifier(settings)
    attack = PGD(network)
    labels = tf.argmax(network(images), -1)  # the attack skips misclassified images
    return lambda: {"robust_accuracy": attack(images, labels).accuracy}


def _autoattack(settings: Settings) -> Step:
    folder = settings.required_data()
    case = np.load(folder / "case.npz")
    images, labels, epsilon = case["images"], case["labels"], float(case["epsilon"])
    attack = AutoAttack(keras.saving.load_model(folder / "model.keras"), batch_size=settings.batch)
    return lambda: {"robust_accuracy": attack(images, labels, epsilon=epsilon).accuracy}


TRAINING_WORKLOADS: dict[str, Callable[[Settings], TrainingWorkload]] = {
    "det_advprop": functools.partial(_detection_training, ["d0_ntg"]),
    "det_advprop_fast": functools.partial(_detection_training, ["d0_ntg", "variants/fast"]),
    "vanilla": functools.partial(_detection_training, ["d0_vanilla"]),
    "finetune": functools.partial(_detection_training, ["finetune"], is_pretrained=True),
    "cap": _cap,
}
WORKLOADS: dict[str, Callable[[Settings], Step]] = {
    **TRAINING_WORKLOADS,
    "detect": _detect,
    "pgd": _pgd,
    "autoattack": _autoattack,
    "input": functools.partial(_input, ["d0_vanilla"]),
    "finetune_input": functools.partial(_input, ["finetune"]),
}

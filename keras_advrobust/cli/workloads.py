"""The steps that the benchmark times, built as training and export build them."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.attacks import PGD
from keras_advrobust.classification import CAP, DeiT, Visformer
from keras_advrobust.detection import (
    DetAdvProp,
    Detector,
    EfficientDet,
    MaxMaxAttack,
    assign_targets,
)
from keras_advrobust.detection.efficientdet import VARIANTS
from keras_advrobust.errors import UserError
from keras_advrobust.layers.precision import set_precision
from keras_advrobust.serving.export import write_saved_model
from keras_advrobust.step import TrainingStep
from keras_advrobust.training import Execution, Optimization
from keras_advrobust.training.state import Phase, TrainingState

Step = Callable[[], object]  # returns a number, which makes a GPU finish its work

_CLASSIFIERS = {"visformer": Visformer, "deit": DeiT}


@dataclasses.dataclass(frozen=True)
class Settings:
    model: str | None
    batch: int
    classes: int
    size: int | None
    execution: Execution


def _detector(settings: Settings) -> Detector:
    network = EfficientDet(settings.classes, settings.model or "d0")
    side = settings.size or VARIANTS[network.variant].image_size
    return Detector(network, {i: str(i) for i in range(settings.classes)}, (side, side))


def _detection_training(settings: Settings, **method: Any) -> Step:
    detector = _detector(settings)
    boxes = tf.constant([[50.0, 60, 200, 300], [300, 300, 400, 380]]) * detector.image_size[0] / 512
    anchors = detector.network.anchors(detector.image_size)
    targets = assign_targets(anchors, boxes, tf.zeros(2, tf.int32))
    images = tf.random.uniform([settings.batch, *detector.image_size, 3])
    data = images, tf.nest.map_structure(lambda x: tf.stack([x] * settings.batch), targets)
    return _training_step(DetAdvProp(detector.network, **method), Optimization(), data, settings)


def _training_step(
    model: TrainingStep, optimization: Optimization, data: tuple, settings: Settings
) -> Step:
    optimizer = optimization.build(settings.batch, steps=10_000, steps_per_epoch=1000)
    set_precision(model.network, settings.execution.precision)
    phases = [Phase(model.name, model, optimizer, 10_000)]
    state = TrainingState(phases, execution=settings.execution)
    return lambda: float(state.take_step(data)["loss"])


def _detect(settings: Settings) -> Step:
    detector = _detector(settings)
    with tempfile.TemporaryDirectory() as folder:
        write_saved_model(detector.network, detector.signatures(), Path(folder))
        exported = tf.saved_model.load(folder)
    shape = [settings.batch, *detector.image_size, 3]
    pixels = tf.cast(tf.random.uniform(shape, 0, 256), tf.uint8)
    return lambda: int(exported.signatures["pixels"](pixels)["num_detections"][0])


def _classifier(settings: Settings) -> tuple[keras.Model, tuple]:
    kind = _CLASSIFIERS.get((settings.model or "visformer").split("_")[0])
    if kind is None:
        choices = ", ".join(_CLASSIFIERS)
        raise UserError(f"There is no classifier '{settings.model}', only {choices}.")
    network = kind(2, settings.size or 224)
    images = tf.random.uniform([settings.batch, *network.image_size, 3])
    return network, (images, tf.range(settings.batch) % 2)


def _cap(settings: Settings) -> Step:
    network, data = _classifier(settings)
    adamw = Optimization("adam", 1e-4, settings.batch, decoupled_weight_decay=1e-4)
    return _training_step(CAP(network), adamw, data, settings)


def _pgd(settings: Settings) -> Step:
    network, (images, _) = _classifier(settings)
    attack = PGD(network)
    answers = tf.argmax(network(images), -1)  # an image that is wrong already would be skipped
    return lambda: attack(images, answers).accuracy


WORKLOADS: dict[str, Callable[[Settings], Step]] = {
    "det_advprop": _detection_training,
    "det_advprop_fast": functools.partial(
        _detection_training, attack=MaxMaxAttack(losses=["class"]), adversarial_share=0.5
    ),
    "vanilla": functools.partial(_detection_training, attack=None),
    "detect": _detect,
    "cap": _cap,
    "pgd": _pgd,
}

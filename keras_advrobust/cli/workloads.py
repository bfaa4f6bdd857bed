"""The steps that the benchmark times, built as training and export build them."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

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
from keras_advrobust.serving.export import export
from keras_advrobust.training import Optimization
from keras_advrobust.training.state import Phase, TrainingState

Step = Callable[[], object]  # returns a number, which makes a GPU finish its work

_CLASSIFIERS = {"visformer": Visformer, "deit": DeiT}


def _detector(model: str | None, classes: int, size: int | None) -> Detector:
    network = EfficientDet(classes, model or "d0")
    side = size or VARIANTS[network.variant].image_size
    return Detector(network, {index: str(index) for index in range(classes)}, (side, side))


def _detection_training(
    attack: MaxMaxAttack | None, model: str | None, batch: int, classes: int, size: int | None
) -> Step:
    detector = _detector(model, classes, size)
    boxes = tf.constant([[50.0, 60, 200, 300], [300, 300, 400, 380]]) * detector.image_size[0] / 512
    anchors = detector.network.anchors(detector.image_size)
    targets = assign_targets(anchors, boxes, tf.zeros(2, tf.int32))
    images = tf.random.uniform([batch, *detector.image_size, 3])
    data = images, tf.nest.map_structure(lambda x: tf.stack([x] * batch), targets)
    return _training_step(DetAdvProp(detector.network, attack), Optimization(), data)


def _training_step(model: keras.Model, optimization: Optimization, data: tuple) -> Step:
    optimizer = optimization.build(len(data[0]), steps=10_000, steps_per_epoch=1000)
    state = TrainingState([Phase(model.name, model, optimizer, 10_000)])
    return lambda: float(state.take_step(data)["loss"])


def _detect(model: str | None, batch: int, classes: int, size: int | None) -> Step:
    detector = _detector(model, classes, size)
    with tempfile.TemporaryDirectory() as folder:
        exported = tf.saved_model.load(export(detector, Path(folder)))
    pixels = tf.cast(tf.random.uniform([batch, *detector.image_size, 3], 0, 256), tf.uint8)
    return lambda: int(exported.signatures["pixels"](pixels)["num_detections"][0])


def _classifier(model: str | None, batch: int, size: int | None) -> tuple[keras.Model, tuple]:
    kind = _CLASSIFIERS.get((model or "visformer").split("_")[0])
    if kind is None:
        raise UserError(f"There is no classifier '{model}', only {', '.join(_CLASSIFIERS)}.")
    network = kind(2, size or 224)
    return network, (tf.random.uniform([batch, *network.image_size, 3]), tf.range(batch) % 2)


def _cap(model: str | None, batch: int, classes: int, size: int | None) -> Step:
    network, data = _classifier(model, batch, size)
    adamw = Optimization("adam", 1e-4, batch, decoupled_weight_decay=1e-4)
    return _training_step(CAP(network), adamw, data)


def _pgd(model: str | None, batch: int, classes: int, size: int | None) -> Step:
    network, (images, _) = _classifier(model, batch, size)
    attack = PGD(network)
    answers = tf.argmax(network(images), -1)  # an image that is wrong already would be skipped
    return lambda: attack(images, answers).accuracy


WORKLOADS: dict[str, Callable[..., Step]] = {
    "det_advprop": functools.partial(_detection_training, MaxMaxAttack()),
    "vanilla": functools.partial(_detection_training, None),
    "detect": _detect,
    "cap": _cap,
    "pgd": _pgd,
}

"""Runs a detector over a data set whose images are clean, corrupted or attacked."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks.tracing import trace_for_any_batch
from keras_advrobust.corruptions import corrupt
from keras_advrobust.detection.attacks import DetectorAttack
from keras_advrobust.detection.canvas import Placement, boxes_to_canvas
from keras_advrobust.detection.data.dataset import DetectionSet, LabelledImage
from keras_advrobust.detection.inference import Inference, Prepared, unbatch
from keras_advrobust.detection.postprocess import Candidates, Detections
from keras_advrobust.detection.targets import Targets, assign_targets
from keras_advrobust.evaluation.batching import images_per_batch
from keras_advrobust.exam import Cell
from keras_advrobust.prefetch import in_lists, map_ahead
from keras_advrobust.reading.images import decode_image

_BATCH = 4  # the most on a replica
_PIXELS = 4 * 1024**2
_ATTACKED_PIXELS = 1024**2  # a gradient needs every layer's activations


def batch_size(image_size: tuple[int, int], is_attacked: bool = False) -> int:
    return images_per_batch(image_size, _ATTACKED_PIXELS if is_attacked else _PIXELS, _BATCH)


class Scorer:
    """Holds the graphs, which serve every cell and every set."""

    def __init__(self, inference: Inference) -> None:
        self.inference = inference
        self._decode = _graph(decode_image, tf.TensorSpec([], tf.string))
        self._prepare = _graph(inference.prepare, tf.TensorSpec([None, None, 3], tf.uint8))
        boxes, classes = tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int32)
        self._targets = _graph(
            lambda *truth: assign_targets(
                inference.anchors, truth[0], truth[1], inference.anchors_per_box
            ),
            boxes,
            classes,
        )
        self._candidates = trace_for_any_batch(inference.candidates)
        self._finish = tf.function(inference.finish, autograph=False, reduce_retracing=True)
        self._attacks: dict[DetectorAttack, Callable[..., tf.Tensor]] = {}

    def detect_all(self, dataset: DetectionSet, cell: Cell) -> Iterator[dict[str, np.ndarray]]:
        """Each image's raw detections in order, whatever their scores."""
        pending = (self._run_network(batch) for batch in self.batches(dataset, cell))
        for found in map_ahead(lambda arguments: self._finish(*arguments), pending, ahead=1):
            yield from unbatch(found)

    def detect(self, batch: Prepared) -> Detections:
        return self._finish(*self._run_network(batch))

    def batches(self, dataset: DetectionSet, cell: Cell) -> Iterator[Prepared]:
        """The images as the network gets them."""
        size = batch_size(self.inference.image_size, is_attacked=bool(cell.attack))
        size *= tf.distribute.get_strategy().num_replicas_in_sync
        items = zip(dataset.images, dataset.source.read().as_numpy_iterator(), strict=True)
        loaded = map_ahead(
            lambda item: self._load(item[0], item[1][1], cell),
            items,
            2 * size,
            pixels=lambda item: math.prod(item[0].size),
        )
        with dataset.naming_unreadable_images():
            for images in in_lists(loaded, size):
                with tf.device("CPU"):
                    batch, *rest = tf.nest.map_structure(lambda *rows: tf.stack(rows), *images)
                if cell.attack:
                    batch["canvas"] = self._attack(DetectorAttack.of(cell))(batch["canvas"], *rest)
                yield batch

    def _run_network(self, batch: Prepared) -> tuple[Candidates, tf.Tensor, tf.Tensor]:
        return self._candidates(batch["canvas"]), batch["scale"], batch["size"]

    def _load(self, truth: LabelledImage, encoded: bytes, cell: Cell) -> tuple[Any, ...]:
        pixels = self._decode(tf.constant(encoded))
        if cell.corruption:
            pixels = corrupt(pixels.numpy(), cell.corruption, cell.severity, cell.seed(truth.key))
        image = self._prepare(pixels)
        if not cell.attack:
            return (image,)
        beginning = DetectorAttack.of(cell).begin(image, cell.epsilon, cell.seed(truth.key))
        return image, beginning, self._targets_on_canvas(truth.keep(~truth.crowd), image)

    def _targets_on_canvas(self, truth: LabelledImage, image: Prepared) -> Targets:
        placement = Placement(image["canvas"], image["scale"], tf.zeros(2))
        return self._targets(boxes_to_canvas(truth.boxes, placement), truth.classes)

    def _attack(self, attack: DetectorAttack) -> Callable[..., tf.Tensor]:
        if attack not in self._attacks:
            perturb = functools.partial(attack.perturb, self.inference)
            self._attacks[attack] = trace_for_any_batch(perturb)
        return self._attacks[attack]


def _graph(function: Callable[..., Any], *specs: tf.TensorSpec) -> Callable[..., Any]:
    return tf.function(function, input_signature=specs, autograph=False)

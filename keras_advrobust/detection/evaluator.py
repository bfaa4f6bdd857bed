"""Detection, as evaluation sees it."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from keras_advrobust.attacks.classifier import trace_for_any_batch
from keras_advrobust.corruptions import corrupt
from keras_advrobust.detection.anchors import Targets, assign_targets
from keras_advrobust.detection.attacks import ATTACKS, DetectorAttack, visible_size
from keras_advrobust.detection.canvas import Placement, boxes_to_canvas
from keras_advrobust.detection.coco_classes import VOC_NAMES
from keras_advrobust.detection.data.samples import DetectionSet, LabelledImage
from keras_advrobust.detection.drawing import draw_detections
from keras_advrobust.detection.inference import (
    Candidates,
    Detections,
    Inference,
    Prepared,
    describe,
    unbatch,
)
from keras_advrobust.detection.metrics import SCORES, AveragePrecision, CocoScores, match
from keras_advrobust.errors import UserError
from keras_advrobust.evaluation.batching import images_per_batch
from keras_advrobust.interfaces import Condition, EvalResult, EvalSpec, Metrics, Panel
from keras_advrobust.io.images import decode_image
from keras_advrobust.io.problems import Problem
from keras_advrobust.utils.prefetch import batched, parallel_map
from keras_advrobust.utils.terminal import Progress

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

    def detect_all(self, dataset: DetectionSet, cell: Condition) -> Iterator[dict[str, np.ndarray]]:
        """Each image's raw detections in order, whatever their scores."""
        pending = (self._run_network(batch) for batch in self.batches(dataset, cell))
        for found in parallel_map(lambda arguments: self._finish(*arguments), pending, ahead=1):
            yield from unbatch(found)

    def detect(self, batch: Prepared) -> Detections:
        return self._finish(*self._run_network(batch))

    def batches(self, dataset: DetectionSet, cell: Condition) -> Iterator[Prepared]:
        """The images as the network gets them."""
        size = batch_size(self.inference.image_size, is_attacked=bool(cell.attack))
        size *= tf.distribute.get_strategy().num_replicas_in_sync
        items = zip(dataset.images, dataset.source.read().as_numpy_iterator(), strict=True)
        loaded = parallel_map(
            lambda item: self._load(item[0], item[1][1], cell),
            items,
            2 * size,
            pixels=lambda item: math.prod(item[0].size),
        )
        with dataset.explain_read_errors():
            for images in batched(loaded, size):
                with tf.device("CPU"):
                    batch, *rest = tf.nest.map_structure(lambda *rows: tf.stack(rows), *images)
                if cell.attack:
                    batch["canvas"] = self._attack(DetectorAttack.from_condition(cell))(
                        batch["canvas"], *rest
                    )
                yield batch

    def _run_network(self, batch: Prepared) -> tuple[Candidates, tf.Tensor, tf.Tensor]:
        return self._candidates(batch["canvas"]), batch["scale"], batch["size"]

    def _load(self, truth: LabelledImage, encoded: bytes, cell: Condition) -> tuple[Any, ...]:
        pixels = self._decode(tf.constant(encoded))
        if cell.corruption:
            pixels = corrupt(pixels.numpy(), cell.corruption, cell.severity, cell.seed(truth.key))
        image = self._prepare(pixels)
        if not cell.attack:
            return (image,)
        beginning = DetectorAttack.from_condition(cell).initial_state(
            image, cell.epsilon, cell.seed(truth.key)
        )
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


EVAL_SPEC = EvalSpec(SCORES, ATTACKS, epsilon=1.0)
_PICTURE_SIDE = 360


@dataclasses.dataclass(frozen=True)
class DetectionEvaluator:
    scorer: Scorer
    dataset: DetectionSet  # with the scorer's classes
    score_threshold: float  # for pictures

    @property
    def keys(self) -> list[str]:
        return [image.key for image in self.dataset.images]

    @property
    def groups(self) -> list[str]:
        return self.keys

    @property
    def class_names(self) -> list[str]:
        return list(self.dataset.classes.values())

    @property
    def _limit(self) -> int:
        """That of the whole set, also in a subset."""
        return self.scorer.inference.max_detections

    @property
    def problems(self) -> Sequence[Problem]:
        return self.dataset.problems

    def subset(self, indices: Sequence[int]) -> "DetectionEvaluator":
        return dataclasses.replace(self, dataset=self.dataset.subset(indices, self.dataset.origin))

    def contents(self) -> Iterator[bytes]:
        yield json.dumps([self.dataset.classes, self._limit]).encode()
        for image in self.dataset.images:
            yield from (x.tobytes() for x in (image.boxes, image.classes, image.crowd, image.areas))
        with self.dataset.explain_read_errors():
            yield from (encoded for _, encoded in self.dataset.source.read().as_numpy_iterator())

    def score(self, cell: Condition, progress: Progress) -> EvalResult:
        detections = []
        for found in self.scorer.detect_all(self.dataset, cell):
            detections.append(found)
            progress("", len(detections) / len(self.dataset))
        reweigh = AveragePrecision(self.dataset, detections, self._limit)
        if cell.corruption:
            scores = reweigh(np.ones((1, len(self.dataset)), np.float32))
            return EvalResult({name: row.item() for name, row in scores.items()}, reweigh)
        coco = CocoScores(self.dataset, detections, self._limit)
        figures = coco.as_metrics()["clean"] | {"precision_recall": coco.precision_recall()}
        if cell.attack:
            settings = DetectorAttack.from_condition(cell)._asdict()
            figures["notes"] = {"epsilon": cell.epsilon, "settings": settings}
        return EvalResult(figures, reweigh)

    def illustrate(self, cell: Condition) -> list[Panel]:
        seen = [
            ({name: values[row] for name, values in batch.items()}, found)
            for batch in self.scorer.batches(self.dataset, cell)
            for row, found in enumerate(unbatch(self.scorer.detect(batch)))
        ]
        return [
            self._panel(truth, *pair) for truth, pair in zip(self.dataset.images, seen, strict=True)
        ]

    def check_masking(self, epsilon: float, attacks: Metrics, progress: Progress) -> Metrics:
        return {}

    def _panel(self, truth: LabelledImage, image: Prepared, found: dict[str, np.ndarray]) -> Panel:
        height, width = visible_size(image)
        zoom = _PICTURE_SIDE / max(height, width)
        pixels = np.round(255 * image["canvas"].numpy()[:height, :width]).astype(np.uint8)
        picture = Image.fromarray(pixels).resize(
            (max(1, round(zoom * width)), max(1, round(zoom * height)))
        )
        moved = found | {"boxes": found["boxes"] * zoom * np.tile(image["scale"], 2)}
        described = describe(moved, self.dataset.classes, self.score_threshold)
        drawn = draw_detections(np.asarray(picture), described, least_width=2)
        shown = found["scores"] >= np.float32(self.score_threshold)
        hits, ignored = (flags[shown, 0] for flags in match(truth, found, self._limit))
        answer = f"{hits.sum()} of {np.sum(~truth.crowd)} found, {np.sum(~hits & ~ignored)} false"
        return Panel(truth.file_name or truth.name, [drawn], answer)


_SYNONYMS = VOC_NAMES | {voc: coco for coco, voc in VOC_NAMES.items()}


def shared_classes(
    dataset: DetectionSet, classes: dict[int, str]
) -> tuple[DetectionSet, list[int]]:
    """The set with only those of a model's `classes` that it has too, and their output channels.

    The classes keep the model's ids and take the set's spelling.
    """
    declared = set(dataset.classes.values())
    taken = declared & set(classes.values())
    spelling = {name.casefold(): name for name in sorted(declared - taken)}
    known = {name.casefold() for name in classes.values()}

    def respelt(name: str) -> str:
        folded = name.casefold()
        if name in taken:
            return name
        if folded not in spelling and _SYNONYMS.get(folded) not in known:
            folded = _SYNONYMS.get(folded, folded)
        return spelling.pop(folded, name)

    dataset = dataset.with_classes({key: respelt(name) for key, name in classes.items()})
    # Unnamed classes are matched by id, which only their boxes show.
    with_boxes = set(np.concatenate([image.classes for image in dataset.images]).tolist())
    if not with_boxes:
        raise UserError(f"{dataset.origin} has no boxes to score. Give labelled data.")
    entries = list(dataset.classes.items())
    channels = [i for i, (_, name) in enumerate(entries) if name in declared or i in with_boxes]
    return dataset.with_classes(dict(entries[index] for index in channels)), channels

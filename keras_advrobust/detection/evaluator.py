"""Scores a detector on a data set: clean, corrupted and attacked."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from keras_advrobust.attacks.classifier import trace_for_any_batch
from keras_advrobust.corruptions import corrupt
from keras_advrobust.detection.attacks import ATTACKS, DetectorAttack, visible_size
from keras_advrobust.detection.canvas import Placement, boxes_to_canvas
from keras_advrobust.detection.coco_classes import VOC_NAMES
from keras_advrobust.detection.data.samples import DetectionSet, LabelledImage
from keras_advrobust.detection.drawing import draw_detections
from keras_advrobust.detection.inference import (
    Candidates,
    Inference,
    Prepared,
    batch_size,
    stack,
    to_records,
    unbatch,
)
from keras_advrobust.detection.metrics import SCORES, AveragePrecision, CocoScores, match
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Condition, EvalResult, EvalSpec, GalleryItem, Metrics
from keras_advrobust.io.problems import Problem
from keras_advrobust.utils.prefetch import batched, parallel_map
from keras_advrobust.utils.terminal import Progress

_PICTURE_SIDE = 360
_SYNONYMS = VOC_NAMES | {voc: coco for coco, voc in VOC_NAMES.items()}


def eval_spec() -> EvalSpec:
    def caveat(name: str, metrics: Metrics) -> str | None:
        limit = metrics.get("max_detections")
        return limit and f"AP and AR on {name}, AR100 too, count up to {limit} detections an image."

    note = "Boxes are those above the model's stored threshold, and count as found at IoU 0.5."
    return EvalSpec(SCORES, ATTACKS, epsilon=1.0, gallery_note=note, caveat=caveat)


@dataclasses.dataclass(frozen=True)
class DetectionEvaluator:
    """The `interfaces.Evaluator` of a detector."""

    inference: Inference
    dataset: DetectionSet  # with the classes that `inference` outputs
    score_threshold: float = 0.0  # for the gallery only
    # An attack holds its graphs, so conditions and subsets share these.
    _attacks: dict[DetectorAttack, Callable] = dataclasses.field(default_factory=dict)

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
    def problems(self) -> Sequence[Problem]:
        return self.dataset.problems

    def subset(self, indices: Sequence[int]) -> "DetectionEvaluator":
        return dataclasses.replace(self, dataset=self.dataset.subset(indices, self.dataset.origin))

    def cache_key_parts(self) -> Iterator[bytes]:
        yield json.dumps([self.dataset.classes, self.inference.max_detections]).encode()
        for image in self.dataset.images:
            yield from (x.tobytes() for x in (image.boxes, image.classes, image.crowd, image.areas))
        with self.dataset.explain_read_errors():
            yield from self._encoded_images()

    def score(self, condition: Condition, progress: Progress) -> EvalResult:
        detections, limit = [], self.inference.max_detections
        for found in self.predict_all(condition):
            detections.append(found)
            progress("", len(detections) / len(self.dataset))
        weighted_scores = AveragePrecision(self.dataset, detections, limit)
        if condition.corruption:  # only `SCORES` are reported, so pycocotools need not run
            scores = weighted_scores(np.ones((1, len(self.dataset)), np.float32))
            return EvalResult({name: row.item() for name, row in scores.items()}, weighted_scores)
        coco = CocoScores(self.dataset, detections, limit)
        metrics = coco.as_metrics()["clean"] | {"precision_recall": coco.precision_recall()}
        if condition.attack:
            settings = DetectorAttack.from_condition(condition)._asdict()
            metrics["notes"] = {"epsilon": condition.epsilon, "settings": settings}
        return EvalResult(metrics, weighted_scores)

    def gallery_items(self, condition: Condition) -> list[GalleryItem]:
        results = [
            ({name: values[row] for name, values in batch.items()}, found)
            for batch in self.batches(condition)
            for row, found in enumerate(self._postprocess(self._with_candidates(batch)))
        ]
        pairs = zip(self.dataset.images, results, strict=True)
        return [self._gallery_item(truth, *result) for truth, result in pairs]

    def check_masking(self, epsilon: float, attacks: Metrics, progress: Progress) -> Metrics:
        return {}

    def predict_all(self, condition: Condition) -> Iterator[dict[str, np.ndarray]]:
        """Yields each image's detections in order, with no score threshold."""
        pending = map(self._with_candidates, self.batches(condition))
        return itertools.chain.from_iterable(parallel_map(self._postprocess, pending, ahead=1))

    def batches(self, condition: Condition) -> Iterator[Prepared]:
        """Yields the images as the network gets them: corrupted, resized, and then attacked."""
        size = batch_size(self.inference.image_size, is_attacked=bool(condition.attack))
        size *= tf.distribute.get_strategy().num_replicas_in_sync
        items = zip(self.dataset.images, self._encoded_images(), strict=True)
        loaded = parallel_map(
            lambda item: self._load(*item, condition),
            items,
            2 * size,
            pixels=lambda item: math.prod(item[0].size),
        )
        with self.dataset.explain_read_errors():
            for images in batched(loaded, size):
                with tf.device("CPU"):
                    batch, *attack_inputs = stack(images)
                if condition.attack:
                    batch["canvas"] = self._attack(condition)(batch["canvas"], *attack_inputs)
                yield batch

    def _encoded_images(self) -> Iterator[bytes]:
        return (encoded for _, encoded in self.dataset.source.read().as_numpy_iterator())

    def _with_candidates(self, batch: Prepared) -> tuple[Candidates, tf.Tensor, tf.Tensor]:
        return self.inference.traced_candidates(batch["canvas"]), batch["scale"], batch["size"]

    def _postprocess(self, arguments: tuple) -> list[dict[str, np.ndarray]]:
        return list(unbatch(self.inference.traced_postprocess(*arguments)))

    def _load(self, truth: LabelledImage, encoded: bytes, condition: Condition) -> tuple[Any, ...]:
        """The prepared image, and if it will be attacked, the attack's start and the targets."""
        pixels, seed = self.inference.traced_decode(tf.constant(encoded)), condition.seed(truth.key)
        if condition.corruption:
            pixels = corrupt(pixels.numpy(), condition.corruption, condition.severity, seed)
        image = self.inference.traced_prepare(pixels)
        if not condition.attack:
            return (image,)
        attack, truth = DetectorAttack.from_condition(condition), truth.keep(~truth.crowd)
        placement = Placement(image["canvas"], image["scale"], tf.zeros(2))
        boxes = boxes_to_canvas(truth.boxes, placement)
        targets = self.inference.traced_targets(boxes, truth.classes)
        return image, attack.initial_state(image, condition.epsilon, seed), targets

    def _attack(self, condition: Condition) -> Callable[..., tf.Tensor]:
        attack = DetectorAttack.from_condition(condition)
        perturb = trace_for_any_batch(functools.partial(attack.perturb, self.inference))
        return self._attacks.setdefault(attack, perturb)

    def _gallery_item(
        self, truth: LabelledImage, image: Prepared, found: dict[str, np.ndarray]
    ) -> GalleryItem:
        height, width = visible_size(image)
        zoom = _PICTURE_SIDE / max(height, width)
        pixels = np.round(255 * image["canvas"].numpy()[:height, :width]).astype(np.uint8)
        picture = Image.fromarray(pixels).resize(
            (max(1, round(zoom * width)), max(1, round(zoom * height)))
        )
        moved = found | {"boxes": found["boxes"] * zoom * np.tile(image["scale"], 2)}
        records = to_records(moved, self.dataset.classes, self.score_threshold)
        drawn = draw_detections(np.asarray(picture), records, min_line_width=2)
        shown = found["scores"] >= np.float32(self.score_threshold)
        matches = match(truth, found, self.inference.max_detections)
        hits, ignored = (flags[shown, 0] for flags in matches)
        summary = f"{hits.sum()} of {np.sum(~truth.crowd)} found, {np.sum(~hits & ~ignored)} false"
        return GalleryItem(truth.file_name or truth.name, [drawn], summary)


def shared_classes(
    dataset: DetectionSet, classes: dict[int, str]
) -> tuple[DetectionSet, list[int]]:
    """Restricts the set to the classes that the model has too, and lists their output channels.

    The classes keep the model's ids and take the set's spelling.
    """
    declared = set(dataset.classes.values())
    taken = declared & set(classes.values())
    spelling = {name.casefold(): name for name in sorted(declared - taken)}
    known = {name.casefold() for name in classes.values()}

    def name_in_data(name: str) -> str:
        folded = name.casefold()
        if name in taken:
            return name
        if folded not in spelling and _SYNONYMS.get(folded) not in known:
            folded = _SYNONYMS.get(folded, folded)
        return spelling.pop(folded, name)

    dataset = dataset.with_classes({key: name_in_data(name) for key, name in classes.items()})
    # Unnamed classes are matched by id, so only their boxes show that the set has them.
    with_boxes = set(np.concatenate([image.classes for image in dataset.images]).tolist())
    if not with_boxes:
        raise UserError(f"{dataset.origin} has no boxes to score. Give labelled data.")
    entries = list(dataset.classes.items())
    channels = [i for i, (_, name) in enumerate(entries) if name in declared or i in with_boxes]
    return dataset.with_classes(dict(entries[index] for index in channels)), channels

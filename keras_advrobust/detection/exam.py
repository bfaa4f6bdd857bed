"""Detection, as evaluation sees it."""

import dataclasses
import json
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from keras_advrobust.detection.attacks import ATTACKS, DetectorAttack, visible_size
from keras_advrobust.detection.average_precision import SCORES, AveragePrecision, match
from keras_advrobust.detection.data.dataset import DetectionSet, LabelledImage
from keras_advrobust.detection.drawing import draw_detections
from keras_advrobust.detection.inference import Prepared, describe, unbatch
from keras_advrobust.detection.metrics import CocoScores
from keras_advrobust.detection.scoring import Scorer
from keras_advrobust.exam import Cell, Conventions, Metrics, Outcome, Panel, Progress

CONVENTIONS = Conventions(SCORES, ATTACKS, epsilon=1.0)
_PICTURE_SIDE = 360


@dataclasses.dataclass(frozen=True)
class DetectionExam:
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
    def problems(self) -> list[str]:
        return [str(problem) for problem in self.dataset.problems]

    def subset(self, indices: Sequence[int]) -> "DetectionExam":
        return dataclasses.replace(self, dataset=self.dataset.subset(indices, self.dataset.origin))

    def contents(self) -> Iterator[bytes]:
        yield json.dumps([self.dataset.classes, self._limit]).encode()
        for image in self.dataset.images:
            yield from (x.tobytes() for x in (image.boxes, image.classes, image.crowd, image.areas))
        with self.dataset.naming_unreadable_images():
            yield from (encoded for _, encoded in self.dataset.source.read().as_numpy_iterator())

    def score(self, cell: Cell, progress: Progress) -> Outcome:
        detections = []
        for found in self.scorer.detect_all(self.dataset, cell):
            detections.append(found)
            progress("", len(detections) / len(self.dataset))
        reweigh = AveragePrecision(self.dataset, detections, self._limit)
        if cell.corruption:
            scores = reweigh(np.ones((1, len(self.dataset)), np.float32))
            return Outcome({name: row.item() for name, row in scores.items()}, reweigh)
        coco = CocoScores(self.dataset, detections, self._limit)
        figures = coco.as_metrics()["clean"] | {"precision_recall": coco.precision_recall()}
        if cell.attack:
            settings = DetectorAttack.of(cell)._asdict()
            figures["notes"] = {"epsilon": cell.epsilon, "settings": settings}
        return Outcome(figures, reweigh)

    def illustrate(self, cell: Cell) -> list[Panel]:
        seen = [
            ({name: values[row] for name, values in batch.items()}, found)
            for batch in self.scorer.batches(self.dataset, cell)
            for row, found in enumerate(unbatch(self.scorer.detect(batch)))
        ]
        return [
            self._panel(truth, *pair) for truth, pair in zip(self.dataset.images, seen, strict=True)
        ]

    def audit(self, epsilon: float, attacks: Metrics, progress: Progress) -> Metrics:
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

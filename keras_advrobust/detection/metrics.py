"""The COCO metrics, by pycocotools."""

import contextlib
import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.interfaces import Metrics

NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
_MOST_CLASS_CURVES = 12


class CocoScores:
    """Matches detections to a set's boxes.

    Args:
        dataset: The ground truth.
        detections: For each image in order, `boxes` [N, 4] as (ymin, xmin, ymax, xmax) in its own
            pixels, `scores` [N], and `classes` [N] as indices into the set's classes.
    """

    def __init__(
        self, dataset: DetectionSet, detections: Iterable[Mapping[str, np.ndarray]]
    ) -> None:
        self._dataset = dataset
        truth, found = [], []
        for image_id, (image, detected) in enumerate(zip(dataset.images, detections, strict=True)):
            truth += _annotations(
                image_id, image.boxes, image.classes, area=image.areas, iscrowd=image.crowd
            )
            boxes = detected["boxes"]
            areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
            found += _annotations(
                image_id, boxes, detected["classes"], area=areas, score=detected["scores"]
            )
        with contextlib.redirect_stdout(io.StringIO()):
            self._evaluator = COCOeval(_coco(dataset, truth), _coco(dataset, found), "bbox")
            self._evaluator.evaluate()
            self._evaluator.accumulate()
            self._evaluator.summarize()

    def as_metrics(self) -> Metrics:
        """The 12 COCO figures and AP per class. A figure with no box to judge by is None."""
        figures: Metrics = dict(zip(NAMES, map(_defined, self._evaluator.stats), strict=True))
        precision = self._evaluator.eval["precision"][:, :, :, 0, -1]  # all areas, 100 detections
        figures["per_class"] = {
            name: {
                "AP": _defined(precision[..., index].mean()),
                "AP50": _defined(precision[0, :, index].mean()),
            }
            for index, name in enumerate(self._dataset.classes.values())
        }
        return {"images": len(self._dataset), "clean": figures}

    def precision_recall(self) -> Metrics:
        """Precision at the recalls 0, 0.01, ... 1: the classes' mean, and each of a few's own."""
        precision = self._evaluator.eval["precision"][:, :, :, 0, -1]
        present = np.flatnonzero(precision[0, 0] >= 0)
        if not present.size:
            return {}
        curves = {
            "IoU 0.5": precision[0][:, present].mean(1),
            "IoU 0.75": precision[5][:, present].mean(1),
        }
        if 1 < present.size <= _MOST_CLASS_CURVES:
            names = list(self._dataset.classes.values())
            curves |= {f"{names[index]}, IoU 0.5": precision[0, :, index] for index in present}
        return {title: curve.round(4).tolist() for title, curve in curves.items()}

    def best_threshold(self) -> float | None:
        """The score threshold with the best F1 at IoU 0.5, or None if nothing was found."""
        any_area = self._evaluator.params.areaRng[0]
        cells = [cell for cell in self._evaluator.evalImgs if cell and cell["aRng"] == any_area]
        if not cells:
            return None
        counted = ~np.concatenate([cell["dtIgnore"][0] for cell in cells]).astype(bool)
        hits = np.concatenate([cell["dtMatches"][0] > 0 for cell in cells])[counted]
        scores = np.concatenate([cell["dtScores"] for cell in cells])[counted]
        if not hits.any():
            return None
        objects = sum(np.count_nonzero(cell["gtIgnore"] == 0) for cell in cells)
        order = np.argsort(-scores, kind="stable")
        f1 = 2 * np.cumsum(hits[order]) / (objects + np.arange(1, len(order) + 1))
        last = int(np.argmax(f1))
        # Halfway to the next score, so that rounding cannot flip the last detection.
        return float(scores[order[last : last + 2]].mean())


def _annotations(
    image_id: int, boxes: np.ndarray, classes: np.ndarray, **fields: np.ndarray
) -> list[dict[str, Any]]:
    return [
        {"image_id": image_id, "category_id": int(index), "bbox": [x, y, right - x, bottom - y]}
        | {name: values[row].item() for name, values in fields.items()}
        for row, ((y, x, bottom, right), index) in enumerate(
            zip(boxes.tolist(), classes, strict=True)
        )
    ]


def _coco(dataset: DetectionSet, annotations: list[dict[str, Any]]) -> COCO:
    for number, annotation in enumerate(annotations, start=1):  # id 0 would mean "unmatched"
        annotation["id"] = number
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(dataset))],
        "categories": [{"id": index} for index in range(len(dataset.classes))],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _defined(value: float) -> float | None:
    return float(value) if value >= 0 else None

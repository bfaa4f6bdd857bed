"""The COCO metrics by pycocotools, and a weighted AP for the bootstrap, which it cannot compute."""

import contextlib
import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import scipy.sparse
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from keras_advrobust.detection.data.samples import DetectionSet, LabelledImage
from keras_advrobust.detection.inference import COCO_LIMIT, detection_limit
from keras_advrobust.interfaces import Metrics

NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
_MAX_CLASS_CURVES = 12
SCORES = ("AP", "AP50", "AP75")
_COCO = Params("bbox")
_IOUS, _RECALLS = _COCO.iouThrs, _COCO.recThrs
_AT_50, _AT_75 = 0, 5

Found = Mapping[str, np.ndarray]
"""One image's `boxes` [N, 4] as (ymin, xmin, ymax, xmax), `scores` [N] and `classes` [N]."""


class CocoScores:
    """The COCO metrics of detections on a data set.

    Args:
        dataset: The ground truth.
        detections: For each image in order, `boxes` [N, 4] as (ymin, xmin, ymax, xmax) in its own
            pixels, `scores` [N], and `classes` [N] as indices into the set's classes.
        limit: pycocotools' `maxDets`, in place of 100 in every metric, `AR100` too. None takes the
            set's `detection_limit`.
    """

    def __init__(
        self,
        dataset: DetectionSet,
        detections: Iterable[Found],
        limit: int | None = None,
    ) -> None:
        self._dataset, self._limit = dataset, limit or detection_limit(dataset)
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
        kind = _CrowdedEval if self._limit > COCO_LIMIT else COCOeval
        with contextlib.redirect_stdout(io.StringIO()):
            self._evaluator = kind(_coco(dataset, truth), _coco(dataset, found), "bbox")
            self._evaluator.params.maxDets = [1, min(10, self._limit), self._limit]
            self._evaluator.evaluate()
            self._evaluator.accumulate()

    def as_metrics(self) -> Metrics:
        """The 12 COCO metrics and AP per class. A metric with no ground-truth box is None."""
        # Not by `summarize`, whose AP is -1 at any limit but 100.
        by_area = self._evaluator.eval["precision"][..., -1]  # [IoUs, recalls, classes, areas]
        precision, *by_size = np.moveaxis(by_area, -1, 0)
        recall = self._evaluator.eval["recall"].T  # [limits, areas, classes, IoUs]
        parts = precision, *precision[[_AT_50, _AT_75]], *by_size, *recall[:, 0], *recall[-1, 1:]
        metrics: Metrics = dict(zip(NAMES, map(_mean, parts), strict=True))
        if self._limit != COCO_LIMIT:
            metrics["max_detections"] = self._limit
        metrics["per_class"] = {
            name: {"AP": _mean(precision[..., index]), "AP50": _mean(precision[0, :, index])}
            for index, name in enumerate(self._dataset.classes.values())
        }
        return {"images": len(self._dataset), "clean": metrics}

    def precision_recall(self) -> Metrics:
        """Precision at the recalls 0, 0.01, ... 1: the mean, and by class if there are few."""
        precision = self._evaluator.eval["precision"][:, :, :, 0, -1]
        present = np.flatnonzero(precision[0, 0] >= 0)
        if not present.size:
            return {}
        curves = {
            "IoU 0.5": precision[_AT_50][:, present].mean(1),
            "IoU 0.75": precision[_AT_75][:, present].mean(1),
        }
        if 1 < present.size <= _MAX_CLASS_CURVES:
            names = list(self._dataset.classes.values())
            curves |= {f"{names[index]}, IoU 0.5": precision[0, :, index] for index in present}
        return {title: curve.round(4).tolist() for title, curve in curves.items()}

    def best_threshold(self) -> float | None:
        """The score threshold with the best F1 at IoU 0.5, or None if nothing was found."""
        any_area = self._evaluator.params.areaRng[0]
        results = [each for each in self._evaluator.evalImgs if each and each["aRng"] == any_area]
        if not results:
            return None
        counted = ~np.concatenate([each["dtIgnore"][0] for each in results]).astype(bool)
        hits = np.concatenate([each["dtMatches"][0] > 0 for each in results])[counted]
        scores = np.concatenate([each["dtScores"] for each in results])[counted]
        if not hits.any():
            return None
        objects = sum(np.count_nonzero(each["gtIgnore"] == 0) for each in results)
        order = np.argsort(-scores, kind="stable")
        f1 = 2 * np.cumsum(hits[order]) / (objects + np.arange(1, len(order) + 1))
        last = int(np.argmax(f1))
        # Halfway to the next score, so that rounding cannot flip the last detection.
        return float(scores[order[last : last + 2]].mean())


class AveragePrecision:
    """Matches each image's detections once, and then scores any weighting of the images.

    The arguments are those of `CocoScores`.
    """

    def __init__(
        self, dataset: DetectionSet, detections: Iterable[Found], limit: int | None = None
    ) -> None:
        limit = limit or detection_limit(dataset)
        columns = []
        for index, (truth, found) in enumerate(zip(dataset.images, detections, strict=True)):
            ids = np.full(len(found["scores"]), index)
            columns.append((ids, found["scores"], found["classes"], *match(truth, found, limit)))
        images, scores, classes, hits, ignored = map(np.concatenate, zip(*columns, strict=True))
        count, order = len(dataset.classes), np.argsort(-scores, kind="stable")
        self._objects = np.array(
            [np.bincount(truth.classes[~truth.crowd], minlength=count) for truth in dataset.images]
        ).astype(float)
        self._rankings = [
            _Ranking(images[rows], hits[rows], ignored[rows], len(dataset))
            for rows in (order[classes[order] == index] for index in range(count))
        ]

    def __call__(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Each of `SCORES` [R], if image i counts `weights[r, i]` times. NaN if no object does."""
        objects = weights @ self._objects
        total = np.zeros((len(weights), len(_IOUS)))
        for ranking, counts in zip(self._rankings, objects.T, strict=True):
            total += ranking.average_precision(weights, counts)
        with np.errstate(invalid="ignore"):
            means = total / np.count_nonzero(objects, 1, keepdims=True)
        return dict(zip(SCORES, (means.mean(1), means[:, _AT_50], means[:, _AT_75]), strict=True))


def match(truth: LabelledImage, found: Found, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Which detections hit an object, and which are ignored, at each IoU: both bool [N, 10].

    Only each class's best `limit` count.
    """
    hits = np.zeros((len(found["scores"]), len(_IOUS)), bool)
    order = np.argsort(-found["scores"], kind="stable")
    surplus = np.zeros(len(order), bool)
    if len(order) > limit:
        for index in np.unique(found["classes"]):
            surplus[order[found["classes"][order] == index][limit:]] = True
    overlaps = np.reshape(
        mask.iou(_xywh(found["boxes"]), _xywh(truth.boxes), truth.crowd.astype(np.uint8)),
        (len(order), len(truth.classes)),
    )
    overlaps = overlaps * (found["classes"][:, None] == truth.classes) * ~surplus[:, None]
    objects = overlaps[:, ~truth.crowd][:, ::-1]  # a tie goes to the later object
    taken = np.zeros((len(_IOUS), objects.shape[1]), bool)
    for row in order[objects.max(1, initial=0)[order] >= _IOUS[0]]:
        free = np.where(taken, 0, objects[row])
        hits[row] = hit = free.max(1) >= _IOUS
        taken[hit, free.argmax(1)[hit]] = True
    in_crowd = overlaps[:, truth.crowd].max(1, initial=0, keepdims=True) >= _IOUS
    return hits, ~hits & (in_crowd | surplus[:, None])


class _CrowdedEval(COCOeval):
    """Matches as pycocotools does, but looks only at the boxes that overlap.

    Its own loop over every pair takes seconds for each image with hundreds of objects.
    """

    def computeIoU(self, imgId: int, catId: int) -> Any:
        return None  # every image's matrix at once would take gigabytes

    def evaluateImg(self, imgId: int, catId: int, aRng: Any, maxDet: int) -> Any:
        truth = self._gts[imgId, catId]
        found = sorted(self._dts[imgId, catId], key=lambda box: -box["score"])[:maxDet]
        if not truth and not found:
            return None

        def is_out_of_range(boxes: list[Any]) -> np.ndarray:
            return np.array([not aRng[0] <= box["area"] <= aRng[1] for box in boxes], bool)

        crowd = np.array([box["iscrowd"] for box in truth], bool)
        ignored = crowd | is_out_of_range(truth)
        overlaps = np.reshape(super().computeIoU(imgId, catId), (len(found), len(truth)))
        levels = self.params.iouThrs[:, None]
        taken = np.zeros((len(levels), len(truth)), bool)
        matched = np.zeros((len(levels), len(found)), bool)
        uncounted = np.tile(is_out_of_range(found), (len(levels), 1))
        for row in np.flatnonzero(overlaps.max(1, initial=0) >= levels[0]):
            near = np.flatnonzero(overlaps[row] >= levels[0])
            # Objects that count come first, then the larger overlap, then the later object.
            near = near[np.lexsort((-near, -overlaps[row, near], ignored[near]))]
            is_free = (overlaps[row, near] >= levels) & ~taken[:, near]
            matched[:, row] = hit = is_free.any(1)
            chosen = near[is_free.argmax(1)[hit]]
            uncounted[hit, row], taken[hit, chosen] = ignored[chosen], ~crowd[chosen]
        return {
            "aRng": aRng,
            "dtScores": [box["score"] for box in found],
            "dtMatches": matched,
            "dtIgnore": uncounted,
            "gtIgnore": ignored,
        }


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


def _mean(values: np.ndarray) -> float | None:
    """pycocotools has -1 where there is no ground-truth box."""
    defined = values[values >= 0]
    return float(defined.mean()) if defined.size else None


class _Ranking:
    """One class's detections, best first.

    Most are false at every IoU, and only need counting. The rest, hits or ignored, are "events".
    """

    def __init__(
        self, images: np.ndarray, hits: np.ndarray, ignored: np.ndarray, image_count: int
    ) -> None:
        is_event = (hits | ignored).any(1)
        self._images, self._hits, self._ignored = (x[is_event] for x in (images, hits, ignored))
        next_event = np.cumsum(is_event) - is_event
        self._since_last_event = scipy.sparse.csr_array(
            (np.ones(len(images), np.float32), (next_event, images)),
            shape=(len(self._images) + 1, image_count),
        )[:-1]

    def average_precision(self, weights: np.ndarray, objects: np.ndarray) -> np.ndarray:
        """[R, IoUs], from the images' weights [R, images] and the weighted objects [R]."""
        result = np.zeros((len(weights), len(_IOUS)))
        seen = np.cumsum((self._since_last_event @ weights.T).T, 1)
        weights = weights[:, self._images]
        for level, (hits, ignored) in enumerate(zip(self._hits.T, self._ignored.T, strict=True)):
            right, counted = np.cumsum(weights[:, hits], 1), seen[:, hits]
            if ignored.any():
                counted -= np.cumsum(weights * ignored, 1)[:, hits]
            precision = right / np.maximum(counted, 1)
            interpolated = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
            reached = np.searchsorted(_RECALLS, right / np.maximum(objects, 1)[:, None], "right")
            result[:, level] = np.sum(interpolated * np.diff(reached, axis=1, prepend=0), 1)
        return result / len(_RECALLS)


def _xywh(boxes: np.ndarray) -> np.ndarray:
    """In C order, which pycocotools assumes without checking."""
    top, left, bottom, right = boxes.astype(float).T
    return np.ascontiguousarray(np.stack([left, top, right - left, bottom - top], 1))

"""COCO's AP for a sweep and its bootstrap: quick, and with a weight for each image.

pycocotools is too slow for that, and cannot weigh images. The tests hold these figures to its own.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import scipy.sparse
from pycocotools import mask
from pycocotools.cocoeval import Params

from keras_advrobust.detection.data.dataset import DetectionSet, LabelledImage
from keras_advrobust.detection.detection_limit import detection_limit

SCORES = ("AP", "AP50", "AP75")
_COCO = Params("bbox")
_IOUS, _RECALLS = _COCO.iouThrs, _COCO.recThrs
_AT_50, _AT_75 = 0, 5

Found = Mapping[str, np.ndarray]
"""One image's `boxes` [N, 4] as (ymin, xmin, ymax, xmax), `scores` [N] and `classes` [N]."""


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
            owners = np.full(len(found["scores"]), index)
            columns.append((owners, found["scores"], found["classes"], *match(truth, found, limit)))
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


class _Ranking:
    """One class's detections, best first.

    Most are wrong at every IoU, and only need counting. The others are the events.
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
            best_ahead = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
            reached = np.searchsorted(_RECALLS, right / np.maximum(objects, 1)[:, None], "right")
            result[:, level] = np.sum(best_ahead * np.diff(reached, axis=1, prepend=0), 1)
        return result / len(_RECALLS)


def _xywh(boxes: np.ndarray) -> np.ndarray:
    """In C order, which pycocotools assumes without checking."""
    top, left, bottom, right = boxes.astype(float).T
    return np.ascontiguousarray(np.stack([left, top, right - left, bottom - top], 1))

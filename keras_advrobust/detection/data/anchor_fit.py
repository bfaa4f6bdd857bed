"""Finds the boxes whose size or shape no anchor has."""

import numpy as np

from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.problems import Problem, tell
from keras_advrobust.detection.targets import MATCH_IOU


def warn_of_unfit_boxes(
    dataset: DetectionSet, anchors: np.ndarray, image_size: tuple[int, int]
) -> None:
    """`anchors` [A, 4] are the network's for `image_size`."""
    tell(unfit_boxes(dataset, anchors, image_size))


def unfit_boxes(
    dataset: DetectionSet, anchors: np.ndarray, image_size: tuple[int, int]
) -> list[Problem]:
    """Such a box trains only its nearest anchor, and is seldom found."""
    images = dataset.images
    owners = np.repeat(np.arange(len(images)), [len(image.boxes) for image in images])
    used = ~np.concatenate([image.crowd for image in images])
    boxes, owners = np.concatenate([image.boxes for image in images])[used], owners[used]
    zooms = np.divide(image_size, [image.size for image in images]).min(1).astype(np.float32)
    sides = (boxes[:, 2:] - boxes[:, :2]) * zooms[owners, None]
    shapes = np.unique((anchors[:, 2:] - anchors[:, :2]).round(1), axis=0)
    unfit = best_overlaps(sides, shapes) < MATCH_IOU
    small = sides.prod(1) < shapes.prod(1).min()
    size = f"{image_size[1]}×{image_size[0]}"
    return [
        Problem(
            f"{dataset.origin}: at {size}, {rows.sum()} of {len(rows)} boxes {fault}",
            [images[owner].name for owner in np.unique(owners[rows])],
            cure,
        )
        for rows, fault, cure in [
            (
                unfit & small,
                "are too small for every anchor",
                "If they matter, raise IMAGE_SIZE or lower the network's anchor_scale.",
            ),
            (
                unfit & ~small,
                "are too long or too large for every anchor",
                "If they matter, widen the network's anchor_ratios or raise its anchor_scale.",
            ),
        ]
        if rows.any()
    ]


def best_overlaps(sides: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """The highest IoU [N] of each height and width [N, 2] with one of `shapes` centred on it."""
    heights, widths = np.ascontiguousarray(sides.T)
    areas, best = heights * widths, np.zeros(len(sides), sides.dtype)
    for height, width in shapes:
        overlap = np.minimum(heights, height) * np.minimum(widths, width)
        np.maximum(best, overlap / (areas + height * width - overlap), out=best)
    return best

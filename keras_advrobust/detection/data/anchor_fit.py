"""Fits the canvas and the anchors to a data set, and finds the boxes that no anchor suits."""

import numpy as np

from keras_advrobust.detection.anchors import MATCH_IOU, RATIOS
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.detection.models.fpn import LEVELS
from keras_advrobust.detection.models.network import DetectionNetwork
from keras_advrobust.io.problems import Problem
from keras_advrobust.utils.terminal import log
from keras_advrobust.utils.validation import height_and_width

_SIDE_STEP = 32  # the backbone's largest stride
_FINEST_STRIDE = 2 ** LEVELS[0]
_SCALE_RANGE = 2.0, 4.0
_MIN_RATIO_STEP = 1.5


def fit_canvas(dataset: DetectionSet, image_size: int | tuple[int, int]) -> tuple[int, int]:
    """The (height, width) of at most `image_size`² pixels at which the images appear largest."""
    side, width = height_and_width(image_size)
    if not isinstance(image_size, int):  # the user has chosen both sides
        return side, width
    sizes, counts = np.unique([image.size for image in dataset.images], axis=0, return_counts=True)
    steps = range(_SIDE_STEP, side**2 // _SIDE_STEP + 1, _SIDE_STEP)
    canvases = [(height, side**2 // height // _SIDE_STEP * _SIDE_STEP) for height in steps]

    def mean_log_zoom(canvas: tuple[int, int]) -> float:
        return round(np.average(np.log(np.divide(canvas, sizes).min(1)), weights=counts), 6)

    best = max(canvases, key=lambda canvas: (mean_log_zoom(canvas), -canvas[0] * canvas[1]))
    log.info(f"The canvas that suits the images is {best[1]} wide and {best[0]} high.")
    return best


def fit_anchors(
    network: DetectionNetwork, dataset: DetectionSet, image_size: tuple[int, int]
) -> None:
    """Sets `anchor_scale` by the smallest class's small boxes, and `anchor_ratios` by all boxes.

    A network whose anchors differ from its variant's defaults keeps them.
    """
    sides, classes, _ = _boxes_on_canvas(dataset, image_size)
    default_anchors = network.variants[network.variant].anchor_scale, RATIOS
    if (network.anchor_scale, tuple(network.anchor_ratios)) != default_anchors or not len(sides):
        return
    sizes = np.sqrt(sides.prod(1))
    small = min(np.quantile(sizes[classes == index], 0.1) for index in np.unique(classes))
    scale = float(np.clip(round(4 * small / _FINEST_STRIDE) / 4, *_SCALE_RANGE))
    tall, median, wide = np.quantile(sides[:, 1] / sides[:, 0], [0.1, 0.5, 0.9])
    tall, wide = min(tall, median / _MIN_RATIO_STEP), max(wide, median * _MIN_RATIO_STEP)
    ratios = tuple(float(f"{ratio:.2g}") for ratio in (median, wide, tall))
    network.anchor_scale, network.anchor_ratios = scale, ratios
    log.info(f"The anchors that suit the boxes have scale {scale:g} and ratios {ratios}.")


def unfit_boxes(
    dataset: DetectionSet, anchors: np.ndarray, image_size: tuple[int, int]
) -> list[Problem]:
    """Finds the boxes that match none of `anchors` [A, 4], which are those for `image_size`.

    Such a box trains only its nearest anchor, and is seldom detected.
    """
    sides, _, owners = _boxes_on_canvas(dataset, image_size)
    shapes = np.unique((anchors[:, 2:] - anchors[:, :2]).round(1), axis=0)
    unfit = best_overlaps(sides, shapes) < MATCH_IOU
    small = sides.prod(1) < shapes.prod(1).min()
    size = f"{image_size[1]}×{image_size[0]}"
    return [
        Problem(
            f"{dataset.origin}: at {size}, {rows.sum()} of {len(rows)} boxes {reason}",
            [dataset.images[owner].name for owner in np.unique(owners[rows])],
            hint,
        )
        for rows, reason, hint in [
            (
                unfit & small,
                "are too small for every anchor",
                "If they matter, raise `image_size` or lower an anchor_scale that is above 2.",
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


def _boxes_on_canvas(
    dataset: DetectionSet, image_size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each training box's height and width [N, 2], class index [N] and image index [N]."""
    images = dataset.images
    owners = np.repeat(np.arange(len(images)), [len(image.boxes) for image in images])
    used = ~np.concatenate([image.crowd for image in images])
    boxes, owners = np.concatenate([image.boxes for image in images])[used], owners[used]
    classes = np.concatenate([image.classes for image in images])[used]
    zooms = np.divide(image_size, [image.size for image in images]).min(1).astype(np.float32)
    return (boxes[:, 2:] - boxes[:, :2]) * zooms[owners, None], classes, owners

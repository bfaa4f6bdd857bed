"""Anchor boxes, box deltas, and the matching of ground-truth boxes to anchors.

Boxes are (ymin, xmin, ymax, xmax) in pixels. Deltas are (ty, tx, th, tw), relative to an anchor.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

OCTAVES = 3
RATIOS = (1.0, 2.0, 0.5)  # width over height
BACKGROUND = -1
MATCH_IOU = 0.5
_MAX_LOG_SIZE = 20.0  # keeps a diverged delta from decoding to infinity
_MIN_RELATIVE_IOU = 0.25  # of a box's best IoU; anchors below it are not sorted, to save time
_TIE_BREAK = 1e-5  # relative IoU penalty per pixel between centres: only enough to break ties

Targets = dict[str, tf.Tensor]
"""`classes`: int32 [..., anchors], -1 for background. `boxes`: float32 deltas [..., anchors, 4]."""


def anchor_boxes(
    image_size: tuple[int, int], levels: Sequence[int], scale: float, ratios: Sequence[float]
) -> np.ndarray:
    """Float32 [anchors, 4], ordered by level, row, column, octave and width-to-height ratio."""
    half_sizes = np.array(
        [
            (side / math.sqrt(ratio), side * math.sqrt(ratio))
            for side in scale / 2 * 2 ** (np.arange(OCTAVES) / OCTAVES)
            for ratio in ratios
        ]
    )
    boxes = []
    for level in levels:
        grid = np.ceil(np.array(image_size) / 2**level).astype(int)
        centres = np.indices(grid).reshape(2, -1).T[:, None] + 0.5
        corners = np.concatenate([centres - half_sizes, centres + half_sizes], -1)
        boxes.append(corners.reshape(-1, 4) * np.tile(image_size / grid, 2))
    return np.concatenate(boxes).astype(np.float32)


def encode_boxes(boxes: tf.Tensor, anchors: tf.Tensor) -> tf.Tensor:
    """Returns the deltas [..., 4] of boxes [..., 4] relative to anchors [..., 4]."""
    centre, size = _centre_and_size(boxes)
    anchor_centre, anchor_size = _centre_and_size(anchors)
    log_size = tf.math.log(tf.maximum(size, 1e-8) / anchor_size)
    return tf.concat([(centre - anchor_centre) / anchor_size, log_size], -1)


def decode_boxes(deltas: tf.Tensor, anchors: tf.Tensor) -> tf.Tensor:
    """The inverse of `encode_boxes`."""
    anchor_centre, anchor_size = _centre_and_size(anchors)
    centre = anchor_centre + deltas[..., :2] * anchor_size
    half_size = anchor_size * tf.exp(tf.minimum(deltas[..., 2:], _MAX_LOG_SIZE)) / 2
    return tf.concat([centre - half_size, centre + half_size], -1)


def iou_and_giou(deltas: tf.Tensor, others: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the IoU and generalised IoU [...] of two boxes, from deltas [..., 4] to one anchor.

    Neither changes when an axis is stretched, so the anchor itself is not needed.
    """
    sides = []
    for axis in 0, 1:
        a, b = (tf.exp(tf.minimum(x[..., 2 + axis], _MAX_LOG_SIZE)) for x in (deltas, others))
        span = tf.abs(deltas[..., axis] - others[..., axis]) + (a + b) / 2
        hull = tf.maximum(span, tf.maximum(a, b))
        overlap = tf.nn.relu(tf.minimum(a + b - span, tf.minimum(a, b)))
        sides.append((a, b, overlap, hull))
    a, b, intersection, hull = (down * across for down, across in zip(*sides, strict=True))
    union = a + b - intersection
    return intersection / union, intersection / union + union / hull - 1


def assign_targets(
    anchors: tf.Tensor, boxes: tf.Tensor, classes: tf.Tensor, anchors_per_box: int = 1
) -> Targets:
    """Returns one image's training targets.

    An anchor is matched to its best box if their IoU is at least 0.5. Each box is also matched to
    its best anchor, whatever the IoU. Ties go to the lower index.

    Args:
        anchors: Float32 [A, 4].
        boxes: Float32 [N, 4], (ymin, xmin, ymax, xmax) in pixels. N may be 0.
        classes: Int32 [N], class indices from 0. Rows with a negative class are padding.
        anchors_per_box: Above 1, each box is matched to this many of its best anchors, the nearer
            first on a tie, so that small objects get as many as large ones. An anchor that several
            boxes choose goes to the one that it overlaps most.
    """
    anchors = tf.convert_to_tensor(anchors)
    is_valid = tf.cast(classes, tf.int32) >= 0
    boxes = tf.boolean_mask(tf.cast(boxes, tf.float32), is_valid)
    classes = tf.boolean_mask(tf.cast(classes, tf.int32), is_valid)
    matches = _match(anchors, boxes, anchors_per_box)
    positive = tf.where(matches >= 0)
    matched = tf.gather_nd(matches, positive)
    deltas = encode_boxes(tf.gather(boxes, matched), tf.gather_nd(anchors, positive))
    background = tf.fill(tf.shape(matches), BACKGROUND)
    return {
        "classes": tf.tensor_scatter_nd_update(background, positive, tf.gather(classes, matched)),
        "boxes": tf.tensor_scatter_nd_update(tf.zeros_like(anchors), positive, deltas),
    }


def _centre_and_size(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    low, high = tf.split(boxes, 2, axis=-1)
    return (low + high) / 2, high - low


def _match(anchors: tf.Tensor, boxes: tf.Tensor, anchors_per_box: int) -> tf.Tensor:
    """Returns each anchor's box index, or -1. It loops over boxes to avoid an [A, N] IoU matrix."""
    top, left, bottom, right = tf.unstack(anchors, axis=1)
    areas = (bottom - top) * (right - left)
    count = tf.shape(boxes)[0]

    def forced_matches(iou: tf.Tensor, box: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the anchors that a box gets whatever their IoU, and each match's priority."""
        if anchors_per_box == 1:
            return tf.argmax(iou, output_type=tf.int32)[None], tf.ones(1)
        near = tf.cast(tf.where(iou >= _MIN_RELATIVE_IOU * tf.reduce_max(iou))[:, 0], tf.int32)
        offsets = tf.gather(anchors, near) - box
        distances = tf.reduce_sum(tf.abs(offsets[:, :2] + offsets[:, 2:]), 1)
        ranks = tf.gather(iou, near) * (1 - _TIE_BREAK * distances)
        best = tf.gather(near, tf.math.top_k(ranks, tf.minimum(anchors_per_box, tf.size(near)))[1])
        return best, tf.gather(iou, best)

    def match_box(
        index: tf.Tensor, best_iou: tf.Tensor, best_box: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        ymin, xmin, ymax, xmax = tf.unstack(boxes[index], 4)
        overlap = tf.nn.relu(tf.minimum(bottom, ymax) - tf.maximum(top, ymin))
        overlap *= tf.nn.relu(tf.minimum(right, xmax) - tf.maximum(left, xmin))
        iou = overlap / (areas + (ymax - ymin) * (xmax - xmin) - overlap)
        forced, priorities = forced_matches(iou, boxes[index])
        iou = tf.tensor_scatter_nd_update(iou, forced[:, None], 2 + priorities)  # beats any IoU
        iou = tf.ensure_shape(iou, areas.shape)
        return index + 1, tf.maximum(iou, best_iou), tf.where(iou > best_iou, index, best_box)

    _, best_iou, best_box = tf.while_loop(
        lambda index, *_: index < count,
        match_box,
        (0, tf.zeros_like(areas), tf.zeros_like(areas, tf.int32)),
        parallel_iterations=1,
    )
    return tf.where(best_iou >= MATCH_IOU, best_box, -1)

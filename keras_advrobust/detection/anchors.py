"""Anchor boxes, and the code that places a box relative to one.

Boxes are (ymin, xmin, ymax, xmax) in pixels; codes are (ty, tx, th, tw).
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

OCTAVES = 3
RATIOS = (1.0, 2.0, 0.5)  # width over height
_MAX_LOG_SIZE = 20.0  # keeps a diverged code from decoding to infinity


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
        cells = np.ceil(np.array(image_size) / 2**level).astype(int)
        centres = np.indices(cells).reshape(2, -1).T[:, None] + 0.5
        corners = np.concatenate([centres - half_sizes, centres + half_sizes], -1)
        boxes.append(corners.reshape(-1, 4) * np.tile(image_size / cells, 2))
    return np.concatenate(boxes).astype(np.float32)


def encode_boxes(boxes: tf.Tensor, anchors: tf.Tensor) -> tf.Tensor:
    """The codes [..., 4] of boxes [..., 4] relative to anchors [..., 4]."""
    centre, size = _centre_and_size(boxes)
    anchor_centre, anchor_size = _centre_and_size(anchors)
    log_size = tf.math.log(tf.maximum(size, 1e-8) / anchor_size)
    return tf.concat([(centre - anchor_centre) / anchor_size, log_size], -1)


def decode_boxes(codes: tf.Tensor, anchors: tf.Tensor) -> tf.Tensor:
    """The inverse of `encode_boxes`."""
    anchor_centre, anchor_size = _centre_and_size(anchors)
    centre = anchor_centre + codes[..., :2] * anchor_size
    half_size = anchor_size * tf.exp(tf.minimum(codes[..., 2:], _MAX_LOG_SIZE)) / 2
    return tf.concat([centre - half_size, centre + half_size], -1)


def overlaps_of_codes(codes: tf.Tensor, others: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The IoU and generalised IoU [...] of the boxes that two codes [..., 4] give on one anchor.

    Neither changes when an axis is stretched, so the anchor itself is not needed.
    """
    sides = []
    for axis in 0, 1:
        own, other = (tf.exp(tf.minimum(x[..., 2 + axis], _MAX_LOG_SIZE)) for x in (codes, others))
        reach = tf.abs(codes[..., axis] - others[..., axis]) + (own + other) / 2
        hull = tf.maximum(reach, tf.maximum(own, other))
        sides.append(
            (own, other, tf.nn.relu(tf.minimum(own + other - reach, tf.minimum(own, other))), hull)
        )
    own, other, shared, hull = (down * across for down, across in zip(*sides, strict=True))
    union = own + other - shared
    return shared / union, shared / union + union / hull - 1


def _centre_and_size(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    low, high = tf.split(boxes, 2, axis=-1)
    return (low + high) / 2, high - low


BACKGROUND = -1
MATCH_IOU = 0.5
_LEAST_SHARE_OF_BEST = 0.25  # of a box's best IoU; spares it a sort of all anchors
_TIE_BREAK = 1e-5  # for each pixel between the centres: more than rounding, less than any real gap

Targets = dict[str, tf.Tensor]
"""`classes`: int32 [..., anchors], class indices or -1. `boxes`: float32 codes [..., anchors, 4].
"""


def assign_targets(
    anchors: tf.Tensor, boxes: tf.Tensor, classes: tf.Tensor, anchors_per_box: int = 1
) -> Targets:
    """One image's training targets.

    An anchor takes its best box if their IoU is at least 0.5. Each box also claims its best
    anchor, whatever the IoU. Ties go to the lower index.

    Args:
        anchors: Float32 [A, 4].
        boxes: Float32 [N, 4], (ymin, xmin, ymax, xmax) in pixels. N may be 0.
        classes: Int32 [N], class indices from 0. Rows with a negative class are padding.
        anchors_per_box: Above 1, each box claims this many of its best anchors, the nearer first
            on a tie, so that small objects get as many as large ones. An anchor that several
            claim goes to the box that it overlaps most.
    """
    anchors = tf.convert_to_tensor(anchors)
    real = tf.cast(classes, tf.int32) >= 0
    boxes = tf.boolean_mask(tf.cast(boxes, tf.float32), real)
    classes = tf.boolean_mask(tf.cast(classes, tf.int32), real)
    matches = _match(anchors, boxes, anchors_per_box)
    positive = tf.where(matches >= 0)
    matched = tf.gather_nd(matches, positive)
    codes = encode_boxes(tf.gather(boxes, matched), tf.gather_nd(anchors, positive))
    background = tf.fill(tf.shape(matches), BACKGROUND)
    return {
        "classes": tf.tensor_scatter_nd_update(background, positive, tf.gather(classes, matched)),
        "boxes": tf.tensor_scatter_nd_update(tf.zeros_like(anchors), positive, codes),
    }


def _match(anchors: tf.Tensor, boxes: tf.Tensor, anchors_per_box: int) -> tf.Tensor:
    """Each anchor's box index, or -1. Boxes are visited in turn, so a crowd costs no memory."""
    top, left, bottom, right = tf.unstack(anchors, axis=1)
    areas = (bottom - top) * (right - left)
    count = tf.shape(boxes)[0]

    def claim(iou: tf.Tensor, box: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The anchors that a box claims, and the strength of each claim."""
        if anchors_per_box == 1:
            return tf.argmax(iou, output_type=tf.int32)[None], tf.ones(1)
        near = tf.cast(tf.where(iou >= _LEAST_SHARE_OF_BEST * tf.reduce_max(iou))[:, 0], tf.int32)
        offsets = tf.gather(anchors, near) - box
        distances = tf.reduce_sum(tf.abs(offsets[:, :2] + offsets[:, 2:]), 1)
        ranks = tf.gather(iou, near) * (1 - _TIE_BREAK * distances)
        best = tf.gather(near, tf.math.top_k(ranks, tf.minimum(anchors_per_box, tf.size(near)))[1])
        return best, tf.gather(iou, best)

    def visit(
        index: tf.Tensor, best_iou: tf.Tensor, best_box: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        ymin, xmin, ymax, xmax = tf.unstack(boxes[index], 4)
        overlap = tf.nn.relu(tf.minimum(bottom, ymax) - tf.maximum(top, ymin))
        overlap *= tf.nn.relu(tf.minimum(right, xmax) - tf.maximum(left, xmin))
        iou = overlap / (areas + (ymax - ymin) * (xmax - xmin) - overlap)
        claimed, strengths = claim(iou, boxes[index])
        iou = tf.tensor_scatter_nd_update(iou, claimed[:, None], 2 + strengths)  # beats any IoU
        iou = tf.ensure_shape(iou, areas.shape)
        return index + 1, tf.maximum(iou, best_iou), tf.where(iou > best_iou, index, best_box)

    _, best_iou, best_box = tf.while_loop(
        lambda index, *_: index < count,
        visit,
        (0, tf.zeros_like(areas), tf.zeros_like(areas, tf.int32)),
        parallel_iterations=1,
    )
    return tf.where(best_iou >= MATCH_IOU, best_box, -1)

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

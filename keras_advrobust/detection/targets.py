"""Assigns an image's boxes to anchors."""

import tensorflow as tf

from keras_advrobust.detection.anchors import encode_boxes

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

"""Assigns an image's boxes to anchors."""

import tensorflow as tf

from keras_advrobust.detection.anchors import encode_boxes

BACKGROUND = -1
MATCH_IOU = 0.5

Targets = dict[str, tf.Tensor]
"""`classes`: int32 [..., anchors], class indices or -1. `boxes`: float32 codes [..., anchors, 4].
"""


def assign_targets(anchors: tf.Tensor, boxes: tf.Tensor, classes: tf.Tensor) -> Targets:
    """One image's training targets.

    An anchor takes its best box if their IoU is at least 0.5. Each box also claims its best
    anchor, whatever the IoU. Ties go to the lower index.

    Args:
        anchors: Float32 [A, 4].
        boxes: Float32 [N, 4], (ymin, xmin, ymax, xmax) in pixels. N may be 0.
        classes: Int32 [N], class indices from 0. Rows with a negative class are padding.
    """
    anchors = tf.convert_to_tensor(anchors)
    real = tf.cast(classes, tf.int32) >= 0
    boxes = tf.boolean_mask(tf.cast(boxes, tf.float32), real)
    classes = tf.boolean_mask(tf.cast(classes, tf.int32), real)
    matches = _match(anchors, boxes)
    positive = tf.where(matches >= 0)
    matched = tf.gather_nd(matches, positive)
    codes = encode_boxes(tf.gather(boxes, matched), tf.gather_nd(anchors, positive))
    background = tf.fill(tf.shape(matches), BACKGROUND)
    return {
        "classes": tf.tensor_scatter_nd_update(background, positive, tf.gather(classes, matched)),
        "boxes": tf.tensor_scatter_nd_update(tf.zeros_like(anchors), positive, codes),
    }


def _match(anchors: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    """Each anchor's box index, or -1. Boxes are visited in turn, so a crowd costs no memory."""
    top, left, bottom, right = tf.unstack(anchors, axis=1)
    areas = (bottom - top) * (right - left)
    count = tf.shape(boxes)[0]

    def visit(
        index: tf.Tensor, best_iou: tf.Tensor, best_box: tf.Tensor, claimed: tf.TensorArray
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.TensorArray]:
        ymin, xmin, ymax, xmax = tf.unstack(boxes[index], 4)
        overlap = tf.nn.relu(tf.minimum(bottom, ymax) - tf.maximum(top, ymin))
        overlap *= tf.nn.relu(tf.minimum(right, xmax) - tf.maximum(left, xmin))
        iou = overlap / (areas + (ymax - ymin) * (xmax - xmin) - overlap)
        return (
            index + 1,
            tf.maximum(iou, best_iou),
            tf.where(iou > best_iou, index, best_box),
            claimed.write(index, tf.argmax(iou, output_type=tf.int32)),
        )

    claims = tf.TensorArray(tf.int32, count, element_shape=[])
    _, best_iou, best_box, claims = tf.while_loop(
        lambda index, *_: index < count,
        visit,
        (0, tf.zeros_like(areas), tf.zeros_like(areas, tf.int32), claims),
        parallel_iterations=1,
    )
    claimant = tf.math.unsorted_segment_min(tf.range(count), claims.stack(), tf.shape(areas)[0])
    matches = tf.where(claimant < count, claimant, tf.where(best_iou >= MATCH_IOU, best_box, -1))
    return tf.ensure_shape(matches, areas.shape)

"""Turns a network's raw outputs into scored boxes."""

import math

import tensorflow as tf

from keras_advrobust.detection.anchors import decode_boxes
from keras_advrobust.detection.detection_limit import COCO_LIMIT
from keras_advrobust.detection.losses import Outputs

CANDIDATES_PER_DETECTION = 50  # an object has many anchors
MIN_SCORE = 0.001
_SOFT_NMS_SIGMA = 0.25  # the operation decays a score by exp(-IoU² / (2 sigma))

Detections = dict[str, tf.Tensor]
"""Best first, padded with zeros to M: `boxes` float32 [B, M, 4] as (ymin, xmin, ymax, xmax) in
pixels, `scores` float32 [B, M], `classes` int32 [B, M] as indices from 0; and `count` int32 [B]."""

Candidates = tuple[tf.Tensor, tf.Tensor, tf.Tensor]
"""Before suppression: boxes [B, K, 4], scores [B, K] and classes [B, K]."""


def best_candidates(
    outputs: Outputs, anchors: tf.Tensor, max_detections: int = COCO_LIMIT
) -> Candidates:
    """The best pairs of anchor and class. An accelerator can run this, but not the suppression."""
    logits = outputs["class_logits"]
    num_classes = logits.shape[-1]
    anchors = tf.convert_to_tensor(anchors)
    count = CANDIDATES_PER_DETECTION * max(max_detections, COCO_LIMIT)
    # The best pairs all lie on the best anchors, so only those need a full search.
    best_anchors = tf.math.top_k(tf.reduce_max(logits, -1), min(count, anchors.shape[0])).indices
    pairs = best_anchors.shape[-1] * num_classes
    logits = tf.reshape(tf.gather(logits, best_anchors, batch_dims=1), [-1, pairs])
    best_pairs = tf.math.top_k(logits, min(count, pairs))
    anchor_ids = tf.gather(best_anchors, best_pairs.indices // num_classes, batch_dims=1)
    boxes = decode_boxes(
        tf.gather(outputs["box_codes"], anchor_ids, batch_dims=1), tf.gather(anchors, anchor_ids)
    )
    return boxes, tf.sigmoid(best_pairs.values), best_pairs.indices % num_classes


def suppress_overlaps(
    candidates: Candidates,
    anchors: tf.Tensor,
    num_classes: int,
    max_detections: int,
    min_score: float = 0.0,
) -> Detections:
    """Per-class Gaussian soft-NMS. Boxes are not clipped.

    Stopping at `min_score` saves work, and changes no detection that scores as much.
    """
    floor = tf.maximum(0.999 * min_score, MIN_SCORE)  # the operation leaves out an equal score
    reach = 2 * tf.reduce_max(anchors)

    def suppress(candidates: Candidates) -> Detections:
        boxes, scores, classes = candidates
        kept, scores = tf.image.non_max_suppression_with_scores(
            _set_classes_apart(boxes, classes, num_classes, reach),
            scores,
            max_detections,
            iou_threshold=1.0,
            score_threshold=floor,
            soft_nms_sigma=_SOFT_NMS_SIGMA,
        )
        padding = [0, max_detections - tf.size(kept)]
        return {
            "boxes": tf.pad(tf.gather(boxes, kept), [padding, [0, 0]]),
            "scores": tf.pad(scores, [padding]),
            "classes": tf.pad(tf.gather(classes, kept), [padding]),
            "count": tf.size(kept),
        }

    return tf.map_fn(
        suppress,
        candidates,
        fn_output_signature={
            "boxes": tf.TensorSpec([max_detections, 4]),
            "scores": tf.TensorSpec([max_detections]),
            "classes": tf.TensorSpec([max_detections], tf.int32),
            "count": tf.TensorSpec([], tf.int32),
        },
    )


def _set_classes_apart(
    boxes: tf.Tensor, classes: tf.Tensor, num_classes: int, reach: tf.Tensor
) -> tf.Tensor:
    """Moves each class to a tile of its own. A square of tiles keeps float32 offsets small."""
    side = math.isqrt(num_classes) + 1
    tile = tf.cast(tf.stack([classes // side, classes % side] * 2, -1), tf.float32)
    return tf.clip_by_value(boxes, -reach, reach) + 2 * reach * tile

"""From pixels to detections: the steps that prediction, the export and evaluation share."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.detection.anchors import decode_boxes
from keras_advrobust.detection.canvas import place_on_canvas
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.detection.models.network import Outputs

COCO_LIMIT = 100


def detection_limit(*sets: DetectionSet) -> int:
    """COCO's 100 if no image has more objects. Else twice the most, rounded up to a hundred.

    The spare half is for false detections that outrank true ones, and for fuller images to come.
    """
    counts = (np.count_nonzero(~image.crowd) for each in sets for image in each.images)
    most = max(counts, default=0)
    return COCO_LIMIT if most <= COCO_LIMIT else 100 * math.ceil(2 * most / 100)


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


Prepared = dict[str, tf.Tensor]
"""An image's `canvas` and `scale`, as in `Placement`, and its own float32 `size` [2]."""


@dataclasses.dataclass(frozen=True)
class Inference:
    network: keras.Model
    image_size: tuple[int, int]
    num_classes: int
    max_detections: int
    loss: str = "focal"  # with `anchors_per_box`, what it was trained on, and so is attacked on
    anchors_per_box: int = 1
    channels: Sequence[int] | None = None  # the class outputs to use; None takes them all

    @property
    def anchors(self) -> np.ndarray:
        return self.network.anchors(self.image_size)

    def restricted_to(self, channels: Sequence[int]) -> "Inference":
        """The other classes then take up none of an image's `max_detections`."""
        if len(channels) == self.num_classes:
            return self
        return dataclasses.replace(self, num_classes=len(channels), channels=channels)

    def prepare(self, image: tf.Tensor) -> Prepared:
        """From uint8 RGB [H, W, 3]."""
        placement = place_on_canvas(
            image, self.image_size, self.network.padding_color, antialias=self.network.antialias
        )
        size = tf.cast(tf.shape(image)[:2], tf.float32)
        return {"canvas": placement.canvas, "scale": placement.scale, "size": size}

    def outputs(self, canvases: tf.Tensor) -> Outputs:
        outputs = self.network(canvases, training=False)
        if self.channels is None:
            return outputs
        return outputs | {"class_logits": tf.gather(outputs["class_logits"], self.channels, axis=2)}

    def candidates(self, canvases: tf.Tensor) -> Candidates:
        return best_candidates(self.outputs(canvases), self.anchors, self.max_detections)

    def finish(
        self, candidates: Candidates, scale: tf.Tensor, size: tf.Tensor, min_score: float = 0.0
    ) -> Detections:
        """Suppresses overlaps, and moves the boxes to the images' own pixels."""
        found = suppress_overlaps(
            candidates, self.anchors, self.num_classes, self.max_detections, min_score
        )
        scale, size = (tf.tile(pair, [1, 2])[:, None] for pair in (scale, size))
        return found | {"boxes": tf.clip_by_value(found["boxes"] / scale, 0.0, size)}

    def detect(self, batch: Prepared, min_score: float) -> Detections:
        return self.finish(
            self.candidates(batch["canvas"]), batch["scale"], batch["size"], min_score
        )


def unbatch(found: Detections) -> Iterator[dict[str, np.ndarray]]:
    """Each image's `boxes`, `scores` and `classes`, without the padding."""
    arrays = {name: found[name].numpy() for name in ("boxes", "scores", "classes")}
    for row, count in enumerate(found["count"].numpy()):
        yield {name: values[row, :count] for name, values in arrays.items()}


def describe(
    found: dict[str, np.ndarray], classes: dict[int, str], score_threshold: float
) -> list[dict[str, Any]]:
    """One image's detections in the form that `Detector.predict` returns."""
    entries = list(classes.items())
    return [
        {
            "box": box.tolist(),
            "score": float(score),
            "class_id": entries[index][0],
            "class_name": entries[index][1],
        }
        for box, score, index in zip(found["boxes"], found["scores"], found["classes"], strict=True)
        if score >= np.float32(score_threshold)
    ]

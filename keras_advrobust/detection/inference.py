"""From pixels to detections: the steps that prediction, the export and evaluation share."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.attacks.classifier import trace_for_any_batch
from keras_advrobust.detection.anchors import assign_targets, decode_boxes
from keras_advrobust.detection.canvas import place_on_canvas
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.detection.models.network import Outputs
from keras_advrobust.evaluation.batching import images_per_batch
from keras_advrobust.interfaces import Signature
from keras_advrobust.io.images import decode_image, explain_rejection, read_batch
from keras_advrobust.prediction.signatures import IMAGE_BYTES, make_signature

COCO_LIMIT = 100  # detections per image
_MAX_BATCH = 4  # on one replica
_MAX_PIXELS = 4 * 1024**2
_MAX_ATTACKED_PIXELS = 1024**2  # a gradient needs every layer's activations
_CANDIDATES_PER_DETECTION = 50  # an object has many anchors
_MIN_SCORE = 0.001
_SOFT_NMS_SIGMA = 0.25  # the operation decays a score by exp(-IoU² / (2 sigma))

Prepared = dict[str, tf.Tensor]
"""An image's `canvas` and `scale`, as in `Placement`, and its original float32 `size` [2]."""

Detections = dict[str, tf.Tensor]
"""Best first, padded with zeros to M: `boxes` float32 [B, M, 4] as (ymin, xmin, ymax, xmax) in
pixels, `scores` float32 [B, M], `classes` int32 [B, M] as indices from 0; and `count` int32 [B]."""

Candidates = tuple[tf.Tensor, tf.Tensor, tf.Tensor]
"""Before suppression: boxes [B, K, 4], scores [B, K] and classes [B, K]."""


@dataclasses.dataclass(eq=False)
class Inference:
    """A network with its pre- and postprocessing. Each `traced_*` graph is traced only once."""

    network: keras.Model
    image_size: tuple[int, int]
    num_classes: int
    max_detections: int
    loss: str = "focal"  # attacks use the loss and the `anchors_per_box` of training
    anchors_per_box: int = 1
    channels: Sequence[int] | None = None  # the class outputs to use; None uses all

    def __post_init__(self) -> None:
        self.batch_size = batch_size(self.image_size)
        trace, spec = functools.partial(tf.function, autograph=False), tf.TensorSpec
        pairs = spec([None, 2])
        batch = {"canvas": spec([None, *self.image_size, 3]), "scale": pairs, "size": pairs}
        self.traced_decode = trace(decode_image, [spec([], tf.string)])
        self.traced_prepare = trace(self.prepare, [spec([None, None, 3], tf.uint8)])
        self.traced_detect = trace(self.detect, [batch, spec([])])
        # Evaluation splits `detect`, to overlap the network on the replicas with NMS on the CPU.
        self.traced_candidates = trace_for_any_batch(self.candidates)
        self.traced_postprocess = trace(self.postprocess, reduce_retracing=True)
        self.traced_targets = trace(
            lambda boxes, ids: assign_targets(self.anchors, boxes, ids, self.anchors_per_box),
            [spec([None, 4]), spec([None], tf.int32)],
        )

    @property
    def anchors(self) -> np.ndarray:
        return self.network.anchors(self.image_size)

    def restricted_to(self, channels: Sequence[int]) -> "Inference":
        """A copy with new graphs, in which the other classes use up none of `max_detections`."""
        kept = None if len(channels) == self.num_classes else channels
        return dataclasses.replace(self, num_classes=len(channels), channels=kept)

    def prepare(self, image: tf.Tensor) -> Prepared:
        """Resizes and pads uint8 RGB [H, W, 3] to the network's input."""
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

    def postprocess(
        self, candidates: Candidates, scale: tf.Tensor, size: tf.Tensor, min_score: float = 0.0
    ) -> Detections:
        """Suppresses overlaps, and moves the boxes to the images' own pixels."""
        found = suppress_overlaps(
            candidates, self.anchors, self.num_classes, self.max_detections, min_score
        )
        scale, size = (tf.tile(pair, [1, 2])[:, None] for pair in (scale, size))
        return found | {"boxes": tf.clip_by_value(found["boxes"] / scale, 0.0, size)}

    def detect(self, batch: Prepared, min_score: float) -> Detections:
        return self.postprocess(
            self.candidates(batch["canvas"]), batch["scale"], batch["size"], min_score
        )


def batch_size(image_size: Sequence[int], is_attacked: bool = False) -> int:
    max_pixels = _MAX_ATTACKED_PIXELS if is_attacked else _MAX_PIXELS
    return images_per_batch(image_size, max_pixels, _MAX_BATCH)


def make_signatures(
    inference: Inference, classes: dict[int, str], score_threshold: float
) -> dict[str, Signature]:
    canvases = tf.TensorSpec([None, *inference.image_size, 3], name="canvases")
    # One graph of the network serves every signature.
    network = tf.function(inference.outputs, [canvases], autograph=False)
    pair = tf.TensorSpec([2])
    prepared = {"canvas": tf.TensorSpec(canvases.shape[1:]), "scale": pair, "size": pair}

    def detect(batch: Prepared, is_read: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = network(batch["canvas"])
        candidates = best_candidates(outputs, inference.anchors, inference.max_detections)
        found = inference.postprocess(candidates, batch["scale"], batch["size"], score_threshold)
        kept = (found["scores"] >= score_threshold) & (found["scores"] > 0) & is_read[:, None]
        ids = tf.gather(tf.constant(list(classes), tf.int64), found["classes"])
        names = tf.gather(list(classes.values()), found["classes"])
        return {
            "detection_boxes": tf.where(kept[..., None], found["boxes"], 0.0),
            "detection_scores": tf.where(kept, found["scores"], 0.0),
            "detection_classes": tf.where(kept, ids, -1),
            "detection_class_names": tf.where(kept, names, ""),
            # -1 distinguishes an unreadable image from one with no objects.
            "num_detections": tf.where(is_read, tf.math.count_nonzero(kept, 1, dtype=tf.int32), -1),
        }

    def from_bytes(encoded: tf.Tensor) -> dict[str, tf.Tensor]:
        batch, errors = read_batch(
            encoded, lambda item: inference.prepare(decode_image(item)), explain_rejection
        )
        return detect(batch, errors == "") | {"error": errors}

    def from_pixels(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        batch = tf.map_fn(inference.prepare, pixels, fn_output_signature=prepared)
        return detect(batch, tf.ones(tf.shape(pixels)[:1], tf.bool))

    pixels = tf.TensorSpec([None, None, None, 3], tf.uint8, "pixels")
    compared = ["detection_scores"]  # boxes with nearly equal scores may swap places
    return {
        "serving_default": make_signature(from_bytes, IMAGE_BYTES, compared),
        "pixels": make_signature(from_pixels, pixels, compared),
        "raw": make_signature(network, canvases, ["class_logits", "box_codes"], (0, 1)),
    }


def detection_limit(*sets: DetectionSet) -> int:
    """COCO's 100, or if an image has more objects, twice their number rounded up to a hundred.

    The margin is for false detections that outrank true ones, and for more crowded images.
    """
    counts = (np.count_nonzero(~image.crowd) for each in sets for image in each.images)
    max_objects = max(counts, default=0)
    return COCO_LIMIT if max_objects <= COCO_LIMIT else 100 * math.ceil(2 * max_objects / 100)


def best_candidates(
    outputs: Outputs, anchors: tf.Tensor, max_detections: int = COCO_LIMIT
) -> Candidates:
    """The top-scoring pairs of anchor and class. Unlike NMS, this can run on an accelerator."""
    logits = outputs["class_logits"]
    num_classes = logits.shape[-1]
    anchors = tf.convert_to_tensor(anchors)
    count = _CANDIDATES_PER_DETECTION * max(max_detections, COCO_LIMIT)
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

    Stopping at `min_score` saves work, and changes no detection with at least that score.
    """
    floor = tf.maximum(0.999 * min_score, _MIN_SCORE)  # the operation leaves out an equal score
    extent = 2 * tf.reduce_max(anchors)

    def suppress(candidates: Candidates) -> Detections:
        boxes, scores, classes = candidates
        kept, scores = tf.image.non_max_suppression_with_scores(
            _offset_by_class(boxes, classes, num_classes, extent),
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


def _offset_by_class(
    boxes: tf.Tensor, classes: tf.Tensor, num_classes: int, extent: tf.Tensor
) -> tf.Tensor:
    """Moves each class to its own tile, so one NMS serves all. A grid keeps the offsets small."""
    side = math.isqrt(num_classes) + 1
    tile = tf.cast(tf.stack([classes // side, classes % side] * 2, -1), tf.float32)
    return tf.clip_by_value(boxes, -extent, extent) + 2 * extent * tile


def stack(rows: Sequence[Any]) -> Any:
    """Stacks nests of tensors into one batch."""
    return tf.nest.map_structure(lambda *values: tf.stack(values), *rows)


def unbatch(found: Detections) -> Iterator[dict[str, np.ndarray]]:
    """Each image's `boxes`, `scores` and `classes`, without the padding."""
    arrays = {name: found[name].numpy() for name in ("boxes", "scores", "classes")}
    for row, count in enumerate(found["count"].numpy()):
        yield {name: values[row, :count] for name, values in arrays.items()}


def to_records(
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

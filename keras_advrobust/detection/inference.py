"""From pixels to detections: the steps that prediction, the export and evaluation share."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.detection import postprocess
from keras_advrobust.detection.canvas import place_on_canvas
from keras_advrobust.detection.losses import Outputs
from keras_advrobust.detection.postprocess import Candidates, Detections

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
        return postprocess.best_candidates(
            self.outputs(canvases), self.anchors, self.max_detections
        )

    def finish(
        self, candidates: Candidates, scale: tf.Tensor, size: tf.Tensor, min_score: float = 0.0
    ) -> Detections:
        """Suppresses overlaps, and moves the boxes to the images' own pixels."""
        found = postprocess.suppress_overlaps(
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

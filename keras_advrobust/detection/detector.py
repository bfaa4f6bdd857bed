"""A trained network together with its classes, preprocessing and postprocessing."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advrobust import images as image_files
from keras_advrobust.detection import metrics
from keras_advrobust.detection.canvas import place_on_canvas
from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.splits import open_for_evaluation
from keras_advrobust.detection.drawing import draw_detections
from keras_advrobust.detection.efficientdet import EfficientDet
from keras_advrobust.detection.postprocess import Detections, select_detections
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Metrics, Prediction
from keras_advrobust.terminal import track

_EVALUATION_BATCH = 4

Prepared = dict[str, tf.Tensor]


@dataclasses.dataclass
class Detector:
    """Finds objects in images of any size.

    Args:
        network: The plain network.
        classes: The data set's class ids and names, in the order of the network's outputs.
        image_size: The height and width that the network sees.
        score_threshold: Predictions and the export leave out anything that scores less.
        max_detections: Per image.
        trained_on: The keys of the training images, which evaluation leaves out.
    """

    network: EfficientDet
    classes: dict[int, str]
    image_size: tuple[int, int]
    score_threshold: float = 0.3
    max_detections: int = 100
    trained_on: set[str] = dataclasses.field(default_factory=set, repr=False)

    def __post_init__(self) -> None:
        specs = {
            "canvas": tf.TensorSpec([None, *self.image_size, 3]),
            "scale": tf.TensorSpec([None, 2]),
            "size": tf.TensorSpec([None, 2]),
        }
        self._detect = tf.function(self._detect_prepared, [specs], autograph=False)

    @classmethod
    def from_metadata(cls, network: EfficientDet, metadata: dict[str, Any]) -> "Detector":
        classes = {entry["id"]: entry["name"] for entry in metadata["classes"]}
        settings = metadata["score_threshold"], metadata["max_detections"]
        return cls(
            network, classes, tuple(metadata["image_size"]), *settings, set(metadata["trained_on"])
        )

    def metadata(self) -> dict[str, Any]:
        return {
            "task": "detection",
            "classes": [{"id": key, "name": name} for key, name in self.classes.items()],
            "image_size": list(self.image_size),
            "score_threshold": self.score_threshold,
            "max_detections": self.max_detections,
            "trained_on": sorted(self.trained_on),
        }

    def predict(self, image: str | Path | np.ndarray) -> list[dict[str, Any]]:
        """Detects objects in an image file, or in uint8 RGB pixels [H, W, 3].

        Returns:
            Best first, each with `box` (ymin, xmin, ymax, xmax in the image's pixels), `score`,
            `class_id` and `class_name`.
        """
        if isinstance(image, str | Path):
            image = image_files.read_image(Path(image))
        pixels = np.asarray(image)
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[-1] != 3:
            raise UserError(
                f"An image must be uint8 RGB [height, width, 3], not {pixels.dtype} {pixels.shape}."
            )
        batch = {name: value[None] for name, value in self._prepare(pixels).items()}
        return self.describe(next(_unbatch(self._detect(batch))))

    def describe(self, found: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
        """One image's raw detections in the form that `predict` returns."""
        classes = list(self.classes.items())
        return [
            {
                "box": box.tolist(),
                "score": float(score),
                "class_id": classes[index][0],
                "class_name": classes[index][1],
            }
            for box, score, index in zip(
                found["boxes"], found["scores"], found["classes"], strict=True
            )
            if score >= np.float32(self.score_threshold)
        ]

    def find_inputs(self, path: Path) -> list[Path]:
        return image_files.list_images(path) if path.is_dir() else [path]

    def predict_file(self, path: Path) -> Prediction:
        pixels = image_files.read_image(path).numpy()
        found = self.predict(pixels)
        record = {"height": pixels.shape[0], "width": pixels.shape[1], "detections": found}
        return Prediction(record, lambda: draw_detections(pixels, found))

    def detect_all(self, dataset: DetectionSet) -> Iterator[dict[str, np.ndarray]]:
        """Each image's raw detections in order, whatever their scores."""
        batches = (
            dataset.source.read()
            .map(
                lambda _, encoded: self._prepare(image_files.decode_image(encoded)),
                num_parallel_calls=tf.data.AUTOTUNE,
            )
            .batch(_EVALUATION_BATCH)
            .prefetch(2)
        )
        with dataset.naming_unreadable_images():
            for batch in batches:
                yield from _unbatch(self._detect(batch))

    def score(self, dataset: DetectionSet) -> metrics.CocoScores:
        """Scores a set whose classes are this detector's."""
        found = track(self.detect_all(dataset), "Evaluating", len(dataset))
        return metrics.CocoScores(dataset, found)

    def evaluate(
        self, data: str | Path, split: str | None = None, images: str | Path | None = None
    ) -> Metrics:
        """COCO metrics on a data set, whose classes are matched to the model's by name."""
        folder = Path(images) if images else None
        dataset = open_for_evaluation(Path(data), split, folder, self.trained_on)
        return self.score(dataset.with_classes(self.classes)).as_metrics()

    def signatures(self) -> Mapping[str, tuple[Callable[..., Any], tf.TensorSpec]]:
        def serving_default(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
            return self._serve(image_bytes, image_files.decode_image)

        def pixels(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
            return self._serve(pixels, tf.identity)

        return {
            "serving_default": (serving_default, tf.TensorSpec([None], tf.string, "image_bytes")),
            "pixels": (pixels, tf.TensorSpec([None, None, None, 3], tf.uint8, "pixels")),
        }

    def _serve(self, inputs: tf.Tensor, to_pixels: Callable) -> dict[str, tf.Tensor]:
        (batch_specs,) = self._detect.input_signature
        specs = {name: tf.TensorSpec(spec.shape[1:]) for name, spec in batch_specs.items()}
        prepared = tf.map_fn(
            lambda item: self._prepare(to_pixels(item)), inputs, fn_output_signature=specs
        )
        found = self._detect(prepared)
        kept = (found["scores"] >= self.score_threshold) & (found["scores"] > 0)
        ids = tf.constant(list(self.classes), tf.int64)
        names = tf.constant(list(self.classes.values()))
        return {
            "detection_boxes": tf.where(kept[..., None], found["boxes"], 0.0),
            "detection_scores": tf.where(kept, found["scores"], 0.0),
            "detection_classes": tf.where(kept, tf.gather(ids, found["classes"]), -1),
            "detection_class_names": tf.where(kept, tf.gather(names, found["classes"]), ""),
            "num_detections": tf.math.count_nonzero(kept, 1, dtype=tf.int32),
        }

    def _prepare(self, image: tf.Tensor) -> Prepared:
        placement = place_on_canvas(image, self.image_size, self.network.padding_color)
        size = tf.cast(tf.shape(image)[:2], tf.float32)
        return {"canvas": placement.canvas, "scale": placement.scale, "size": size}

    def _detect_prepared(self, batch: Prepared) -> Detections:
        outputs = self.network(batch["canvas"], training=False)
        anchors = self.network.anchors(self.image_size)
        found = select_detections(outputs, anchors, self.max_detections)
        scale, size = (tf.tile(batch[name], [1, 2])[:, None] for name in ("scale", "size"))
        return found | {"boxes": tf.clip_by_value(found["boxes"] / scale, 0.0, size)}


def _unbatch(found: Detections) -> Iterator[dict[str, np.ndarray]]:
    arrays = {name: found[name].numpy() for name in ("boxes", "scores", "classes")}
    for row, count in enumerate(found["count"].numpy()):
        yield {name: values[row, :count] for name, values in arrays.items()}

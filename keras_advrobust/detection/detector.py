"""A trained network together with its classes, preprocessing and postprocessing."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advrobust import images as image_files
from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.splits import open_for_evaluation
from keras_advrobust.detection.drawing import draw_detections
from keras_advrobust.detection.exam import CONVENTIONS, DetectionExam
from keras_advrobust.detection.inference import Inference, describe, unbatch
from keras_advrobust.detection.metrics import CocoScores
from keras_advrobust.detection.network import DetectionNetwork
from keras_advrobust.detection.scoring import Scorer
from keras_advrobust.detection.transfer import shared_classes
from keras_advrobust.errors import UserError
from keras_advrobust.evaluation import Request, evaluate
from keras_advrobust.exam import Cell, Conventions, ExamData
from keras_advrobust.interfaces import Metrics, Prediction
from keras_advrobust.terminal import track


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

    network: DetectionNetwork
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
        self._inference = Inference(
            self.network, self.image_size, len(self.classes), self.max_detections
        )
        self._detect = tf.function(self._inference.detect, [specs], autograph=False)
        self._scorer = Scorer(self._inference)

    @classmethod
    def from_metadata(cls, network: DetectionNetwork, metadata: dict[str, Any]) -> "Detector":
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
        batch = {name: value[None] for name, value in self._inference.prepare(pixels).items()}
        return describe(next(unbatch(self._detect(batch))), self.classes, self.score_threshold)

    def find_inputs(self, path: Path) -> list[Path]:
        return image_files.list_images(path) if path.is_dir() else [path]

    def predict_file(self, path: Path) -> Prediction:
        pixels = image_files.read_image(path).numpy()
        found = self.predict(pixels)
        record = {"height": pixels.shape[0], "width": pixels.shape[1], "detections": found}
        return Prediction(record, lambda: draw_detections(pixels, found))

    def score(self, dataset: DetectionSet) -> CocoScores:
        """Scores a set whose classes are this detector's."""
        found = self._scorer.detect_all(dataset, Cell())
        return CocoScores(dataset, track(found, "Evaluating", len(dataset)))

    def evaluate(self, data: str | Path, split: str | None = None, **options: Any) -> Metrics:
        """The content of metrics.json. The options are `evaluation.Request`'s."""
        return evaluate({"model": self}, Request(data, split, **options)).as_metrics()

    def conventions(self) -> Conventions:
        return CONVENTIONS

    def open_exam(self, data: ExamData) -> DetectionExam:
        whole = open_for_evaluation(data.path, data.split, data.images, data.trained_on)
        dataset, channels = shared_classes(whole, self.classes)
        scorer = Scorer(self._inference.restricted_to(channels))
        return DetectionExam(scorer, dataset, self.score_threshold)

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
            lambda item: self._inference.prepare(to_pixels(item)), inputs, fn_output_signature=specs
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

"""A trained classifier together with its classes and preprocessing."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image
from scipy.special import softmax

from keras_advrobust.attacks import PGD, Classifier
from keras_advrobust.attacks.tracing import trace_for_any_batch
from keras_advrobust.classification import scoring
from keras_advrobust.classification.data import inputs
from keras_advrobust.classification.data.datasets import load_evaluation_data
from keras_advrobust.classification.data.loading import open_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.exam import ClassificationExam, conventions
from keras_advrobust.classification.saliency import draw_panels, overlay, saliency
from keras_advrobust.errors import UserError
from keras_advrobust.evaluation import Request, evaluate
from keras_advrobust.exam import Conventions, ExamData
from keras_advrobust.files import any_path
from keras_advrobust.interfaces import Metrics, Prediction
from keras_advrobust.terminal import log, warn_of

_SLICES_DRAWN = 4


@dataclasses.dataclass
class SliceClassifier:
    """Classifies CT slices, and volumes by the mean of their slices' probabilities.

    Args:
        network: The plain network, which returns logits.
        class_names: In the order of the logits.
        preprocessing: From files to the network's input.
        epsilon: The budget that training used, in 8-bit levels, and the default for attacks.
        renamed_classes: Training's new names for labels, applied again in evaluation.
        trained_on: The keys of the training inputs, which evaluation leaves out.
    """

    network: keras.Model
    class_names: Sequence[str]
    preprocessing: Preprocessing
    epsilon: float = 8.0
    renamed_classes: Mapping[str, str] | None = None
    trained_on: set[str] = dataclasses.field(default_factory=set, repr=False)

    def __post_init__(self) -> None:
        self.classifier = Classifier(self.network)
        self.pgd = PGD(self.classifier)
        self._saliency = trace_for_any_batch(functools.partial(saliency, self.classifier))

    @classmethod
    def from_metadata(cls, network: keras.Model, metadata: dict[str, Any]) -> "SliceClassifier":
        preprocessing = Preprocessing.from_json(metadata["preprocessing"])
        settings = metadata["epsilon"], metadata["renamed_classes"]
        return cls(
            network, metadata["classes"], preprocessing, *settings, set(metadata["trained_on"])
        )

    def metadata(self) -> dict[str, Any]:
        return {
            "task": "classification",
            "classes": list(self.class_names),
            "preprocessing": self.preprocessing.to_json(),
            "epsilon": self.epsilon,
            "renamed_classes": self.renamed_classes,
            "trained_on": sorted(self.trained_on),
        }

    def predict(self, path: str | Path) -> dict[str, Any]:
        """Classifies an image, a NIfTI file or a DICOM series.

        Returns:
            `class_name` and `probabilities` by class; for a volume also `slices`, the same for
            each selected slice with its number, counted from the feet.
        """
        return self.predict_file(Path(path)).record

    def find_inputs(self, path: Path) -> list[Path]:
        with warn_of() as problems:
            return inputs.find_inputs(path, problems)

    def predict_file(self, path: Path) -> Prediction:
        with warn_of() as problems:
            opened = open_input(path, self.preprocessing, problems)
        images = opened.images(self.preprocessing)
        probabilities = softmax(self.classifier.predict(images, scoring.BATCH), -1)
        overall = probabilities.mean(0)
        record = self._answer(overall)
        if inputs.is_volume(path):
            rows = zip(opened.slice_numbers, probabilities, strict=True)
            record["slices"] = [{"slice": number} | self._answer(row) for number, row in rows]
        most_telling = np.sort(np.argsort(-probabilities[:, overall.argmax()])[:_SLICES_DRAWN])
        return Prediction(record, lambda: self.draw(images[most_telling]))

    def draw(self, images: np.ndarray) -> Image.Image:
        """A row for each of [N, H, W, 3]: it and its saliency, and both after an attack."""
        answers = self.classifier.predict(images, scoring.BATCH).argmax(1)
        attacked = self.pgd(images, answers, epsilon=self.epsilon).images
        rows: list[list[tuple[str, np.ndarray]]] = [[] for _ in images]
        for title, batch in ("Clean", images), (f"PGD {self.epsilon:g}/255", attacked):
            probabilities = softmax(self.classifier.predict(batch, scoring.BATCH), -1)
            maps = self._saliency(batch, probabilities.argmax(1)).numpy()
            for row, image, chances, heat in zip(rows, batch, probabilities, maps, strict=True):
                caption = f"{title}: {self.class_names[chances.argmax()]} {chances.max():.2f}"
                row += [(caption, image), ("Saliency", overlay(image, heat))]
        return draw_panels(rows)

    def evaluate(self, data: str | Path, split: str | None = None, **options: Any) -> Metrics:
        """The content of metrics.json. The options are `evaluation.Request`'s."""
        return evaluate({"model": self}, Request(data, split, **options)).as_metrics()

    def conventions(self) -> Conventions:
        return conventions(self.epsilon)

    def open_exam(self, data: ExamData) -> ClassificationExam:
        path = any_path(data.path)
        if not isinstance(path, Path):
            raise UserError(
                f"CT data must be on a local disk, and {path} is not. Copy or mount it."
            )
        slices, problems = load_evaluation_data(
            path,
            self.preprocessing.with_window(data.window),
            self.class_names,
            split=data.split,
            images=data.images,
            rename_classes=self.renamed_classes,
            trained_on=data.trained_on,
        )
        for problem in problems:
            log.warning(problem)
        return ClassificationExam(self.classifier, self._saliency, slices)

    def signatures(self) -> Mapping[str, tuple[Callable[..., Any], tf.TensorSpec]]:
        def serving_default(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
            return self._serve(image_bytes, self.preprocessing.from_bytes)

        def pixels(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
            return self._serve(pixels, self.preprocessing.from_pixels)

        def hounsfield(hounsfield: tf.Tensor) -> dict[str, tf.Tensor]:
            return self._serve(hounsfield, self.preprocessing.from_hounsfield)

        return {
            "serving_default": (serving_default, tf.TensorSpec([None], tf.string, "image_bytes")),
            "pixels": (pixels, tf.TensorSpec([None] * 4, tf.uint8, "pixels")),
            "hounsfield": (hounsfield, tf.TensorSpec([None] * 3, tf.float32, "hounsfield")),
        }

    def _serve(self, items: tf.Tensor, prepare: Callable) -> dict[str, tf.Tensor]:
        spec = tf.TensorSpec([*self.preprocessing.size, 3])
        logits = self.network(tf.map_fn(prepare, items, fn_output_signature=spec), training=False)
        names = tf.gather(list(self.class_names), tf.argmax(logits, -1))
        return {"probabilities": tf.nn.softmax(logits), "class_name": names}

    def _answer(self, probabilities: np.ndarray) -> dict[str, Any]:
        return {
            "class_name": self.class_names[int(probabilities.argmax())],
            "probabilities": dict(zip(self.class_names, probabilities.tolist(), strict=True)),
        }

"""A trained classifier together with its classes and preprocessing."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from PIL import Image

from keras_advrobust.classification.data import inputs
from keras_advrobust.classification.data.datasets import load_evaluation_data
from keras_advrobust.classification.data.inputs import INPUT_KINDS, is_volume
from keras_advrobust.classification.data.loading import open_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.drawing import draw_grid, overlay
from keras_advrobust.classification.evaluator import ClassificationEvaluator, eval_spec
from keras_advrobust.classification.inference import Inference, make_signatures
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import EvalData, EvalSpec, Prediction, Signature
from keras_advrobust.io.input_keys import find_val_overlap
from keras_advrobust.io.problems import report_problems
from keras_advrobust.io.video import is_video
from keras_advrobust.prediction.base import (
    BasePredictor,
    LoadedInput,
    named_records,
    record_or_raise,
)
from keras_advrobust.utils.files import any_path

_SLICES_DRAWN = 4


@dataclasses.dataclass
class SliceClassifier(BasePredictor):
    """Classifies CT slices, and volumes by the mean of their slices' probabilities.

    Args:
        network: The plain network, which returns logits.
        class_names: The classes, in the order of the logits.
        preprocessing: How files become network input.
        epsilon: Training's epsilon, in units of 1/255. It is the default for attacks.
        renamed_classes: New names for labels, as {"1": "COVID"}, which evaluation applies.
        trained_on: The keys of the training inputs, which evaluation leaves out.
        validated_on: The keys of the validation inputs, about which evaluation warns.
    """

    network: keras.Model
    class_names: Sequence[str]
    preprocessing: Preprocessing
    epsilon: float = 8.0
    renamed_classes: Mapping[str, str] | None = None
    trained_on: set[str] = dataclasses.field(default_factory=set, repr=False)
    validated_on: set[str] = dataclasses.field(default_factory=set, repr=False)

    def __post_init__(self) -> None:
        # Keeps the graphs while the attributes stay the same.
        self._cached_inference = functools.lru_cache(1)(Inference)

    @property
    def inference(self) -> Inference:
        return self._cached_inference(self.network, self.preprocessing.size)

    @classmethod
    def from_metadata(cls, network: keras.Model, metadata: dict[str, Any]) -> Self:
        preprocessing = Preprocessing(**metadata["preprocessing"])
        settings = metadata["epsilon"], metadata["renamed_classes"]
        seen = set(metadata["trained_on"]), set(metadata["validated_on"])
        return cls(network, metadata["classes"], preprocessing, *settings, *seen)

    def metadata(self) -> dict[str, Any]:
        return {
            "task": "classification",
            "classes": list(self.class_names),
            "preprocessing": dataclasses.asdict(self.preprocessing),
            "epsilon": self.epsilon,
            "renamed_classes": self.renamed_classes,
            "trained_on": sorted(self.trained_on),
            "validated_on": sorted(self.validated_on),
        }

    def predict(self, source: str | Path) -> Any:
        """Classifies an image, a NIfTI file, a DICOM series or a folder of them.

        Returns:
            `class_name` and `probabilities` by class; for a volume also `slices`, the same for
            each selected slice with its number, counted from the feet. For a folder that is not
            one series, the list of records in predictions.json.
        """
        path = Path(source)
        paths = self.find_inputs(path)
        predictions = self.predict_files(paths)
        if paths == [path]:
            return record_or_raise(next(predictions))
        return list(named_records(path, predictions))

    @staticmethod
    def find_inputs(path: Path) -> list[Path]:
        """The images, volumes and DICOM series at or under `path`, or in a CSV index."""
        paths, problems = inputs.find_inputs(path)
        report_problems(problems)
        return paths

    def draw(self, images: np.ndarray) -> Image.Image:
        """Draws each of [N, H, W, 3] in [0, 1] beside its saliency map, clean and then attacked."""
        inference = self.inference
        predicted = inference.logits(images).argmax(1)
        attacked = inference.attack("pgd")(images, predicted, epsilon=self.epsilon).images
        rows: list[list[tuple[str, np.ndarray]]] = [[] for _ in images]
        for title, batch in ("Clean", images), (f"PGD {self.epsilon:g}/255", attacked):
            probabilities = inference.probabilities(batch)
            maps = inference.traced_saliency(batch, probabilities.argmax(1)).numpy()
            for row, image, scores, heat in zip(rows, batch, probabilities, maps, strict=True):
                caption = f"{title}: {self.class_names[scores.argmax()]} {scores.max():.2f}"
                row += [(caption, image), ("Saliency", overlay(image, heat))]
        return draw_grid(rows)

    def eval_spec(self) -> EvalSpec:
        return eval_spec(self.epsilon)

    def make_evaluator(self, data: EvalData) -> ClassificationEvaluator:
        slices, problems = load_evaluation_data(
            any_path(data.path),
            self.preprocessing.with_window(data.options.get("window")),
            self.class_names,
            split=data.split,
            images=data.images,
            rename_classes=self.renamed_classes,
            trained_on=data.trained_on,
            validated_on=data.validated_on,
        )
        keys = [keys for keys, _ in slices.inputs]
        problems += find_val_overlap(keys, data.validated_on, data.path)
        report_problems(problems)
        inference = Inference(self.inference.classifier, self.preprocessing.size)
        return ClassificationEvaluator(inference, slices, problems)

    def signatures(self) -> Mapping[str, Signature]:
        return make_signatures(self.network, self.class_names, self.preprocessing)

    def _load(self, path: Path) -> list[LoadedInput]:
        if is_video(path):
            raise UserError(f"{path} is a video. A CT classifier takes {INPUT_KINDS}.")
        opened = open_input(path, self.preprocessing)
        report_problems(opened.problems)
        numbers = opened.slice_numbers if is_volume(path) else None
        images = opened.images(self.preprocessing)

        def make_prediction(outputs: list[np.ndarray]) -> Prediction:
            probabilities = np.stack(outputs)
            mean = probabilities.mean(0)
            record = self._to_record(mean)
            if numbers is not None:
                rows = zip(numbers, probabilities, strict=True)
                record["slices"] = [{"slice": n} | self._to_record(row) for n, row in rows]
            most_confident = np.sort(np.argsort(-probabilities[:, mean.argmax()])[:_SLICES_DRAWN])
            return Prediction(path, record, lambda: self.draw(images[most_confident]))

        return [LoadedInput(images, make_prediction)]

    def _is_large(self, path: Path) -> bool:
        with contextlib.suppress(UserError, OSError):  # reported when the file is loaded
            return is_volume(path)
        return False

    def _predict_batch(self, rows: list[np.ndarray]) -> np.ndarray:
        return self.inference.probabilities(np.stack(rows))

    def _to_record(self, probabilities: np.ndarray) -> dict[str, Any]:
        return {
            "class_name": self.class_names[int(probabilities.argmax())],
            "probabilities": dict(zip(self.class_names, probabilities.tolist(), strict=True)),
        }

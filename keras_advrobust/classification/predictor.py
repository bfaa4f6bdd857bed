"""A trained classifier together with its classes and preprocessing."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from PIL import Image
from scipy.special import softmax

from keras_advrobust.attacks import PGD, Classifier
from keras_advrobust.attacks.tracing import trace_for_any_batch
from keras_advrobust.classification import scoring
from keras_advrobust.classification.data import inputs
from keras_advrobust.classification.data.datasets import load_evaluation_data
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.exam import ClassificationExam, conventions
from keras_advrobust.classification.file_batches import Loaded, file_batches
from keras_advrobust.classification.saliency import draw_panels, overlay, saliency
from keras_advrobust.classification.signatures import classifier_signatures
from keras_advrobust.evaluation import Request, evaluate
from keras_advrobust.exam import Conventions, ExamData
from keras_advrobust.files import any_path
from keras_advrobust.input_keys import validation_overlap
from keras_advrobust.interfaces import Metrics, Prediction, Signature
from keras_advrobust.prediction.streams import answer_of, named_records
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
        validated_on: The keys of those that chose this model, of which evaluation warns.
    """

    network: keras.Model
    class_names: Sequence[str]
    preprocessing: Preprocessing
    epsilon: float = 8.0
    renamed_classes: Mapping[str, str] | None = None
    trained_on: set[str] = dataclasses.field(default_factory=set, repr=False)
    validated_on: set[str] = dataclasses.field(default_factory=set, repr=False)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("network", "preprocessing") and hasattr(self, "classifier"):
            self.__post_init__()  # its graphs were made for the earlier value

    def __post_init__(self) -> None:
        self.classifier = Classifier(self.network)
        self._batch_size = scoring.batch_size(self.preprocessing.size)
        self.pgd = PGD(self.classifier, batch_size=self._batch_size)
        self._saliency = trace_for_any_batch(functools.partial(saliency, self.classifier))

    @classmethod
    def from_metadata(cls, network: keras.Model, metadata: dict[str, Any]) -> "SliceClassifier":
        preprocessing = Preprocessing.from_json(metadata["preprocessing"])
        settings = metadata["epsilon"], metadata["renamed_classes"]
        seen = set(metadata["trained_on"]), set(metadata["validated_on"])
        return cls(network, metadata["classes"], preprocessing, *settings, *seen)

    def metadata(self) -> dict[str, Any]:
        return {
            "task": "classification",
            "classes": list(self.class_names),
            "preprocessing": self.preprocessing.to_json(),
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
            return answer_of(next(predictions))
        return list(named_records(path, predictions))

    def find_inputs(self, path: Path) -> list[Path]:
        with warn_of() as problems:
            return inputs.find_inputs(path, problems)

    def predict_files(self, paths: Sequence[Path]) -> Iterator[Prediction]:
        for batch in file_batches(paths, self.preprocessing, self._batch_size):
            readable = [item.images for item in batch if isinstance(item, Loaded)]
            if readable:
                logits = scoring.logits_of(self.classifier, np.concatenate(readable))
                parts = iter(np.split(softmax(logits, -1), np.cumsum(list(map(len, readable)))))
            for item in batch:
                yield self._prediction(item, next(parts)) if isinstance(item, Loaded) else item

    def draw(self, images: np.ndarray) -> Image.Image:
        """A row for each of [N, H, W, 3]: it and its saliency, and both after an attack."""
        answers = scoring.logits_of(self.classifier, images).argmax(1)
        attacked = self.pgd(images, answers, epsilon=self.epsilon).images
        rows: list[list[tuple[str, np.ndarray]]] = [[] for _ in images]
        for title, batch in ("Clean", images), (f"PGD {self.epsilon:g}/255", attacked):
            probabilities = softmax(scoring.logits_of(self.classifier, batch), -1)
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
        slices, problems = load_evaluation_data(
            any_path(data.path),
            self.preprocessing.with_window(data.window),
            self.class_names,
            split=data.split,
            images=data.images,
            rename_classes=self.renamed_classes,
            trained_on=data.trained_on,
            validated_on=data.validated_on,
        )
        problems += validation_overlap(
            [keys for keys, _ in slices.inputs], data.validated_on, data.path
        )
        for problem in problems:
            log.warning(problem)
        return ClassificationExam(self.classifier, self._saliency, slices, problems)

    def signatures(self) -> Mapping[str, Signature]:
        return classifier_signatures(self.network, self.class_names, self.preprocessing)

    def _prediction(self, loaded: Loaded, probabilities: np.ndarray) -> Prediction:
        overall = probabilities.mean(0)
        record = self._answer(overall)
        if loaded.slice_numbers is not None:
            rows = zip(loaded.slice_numbers, probabilities, strict=True)
            record["slices"] = [{"slice": number} | self._answer(row) for number, row in rows]
        most_telling = np.sort(np.argsort(-probabilities[:, overall.argmax()])[:_SLICES_DRAWN])
        return Prediction(loaded.path, record, lambda: self.draw(loaded.images[most_telling]))

    def _answer(self, probabilities: np.ndarray) -> dict[str, Any]:
        return {
            "class_name": self.class_names[int(probabilities.argmax())],
            "probabilities": dict(zip(self.class_names, probabilities.tolist(), strict=True)),
        }

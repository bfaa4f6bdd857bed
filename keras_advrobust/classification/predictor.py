"""A trained classifier together with its classes and preprocessing."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image
from scipy.special import softmax

from keras_advrobust.attacks import PGD, Classifier
from keras_advrobust.attacks.classifier import trace_for_any_batch
from keras_advrobust.classification import inference
from keras_advrobust.classification.data import inputs
from keras_advrobust.classification.data.datasets import load_evaluation_data
from keras_advrobust.classification.data.inputs import INPUT_KINDS, is_volume
from keras_advrobust.classification.data.loading import open_input
from keras_advrobust.classification.data.preprocessing import SIXTEEN_BIT_ERROR, Preprocessing
from keras_advrobust.classification.drawing import draw_panels, overlay, saliency
from keras_advrobust.classification.evaluator import ClassificationEvaluator, eval_spec
from keras_advrobust.errors import UserError
from keras_advrobust.evaluation import Request, evaluate
from keras_advrobust.evaluation.batching import pixels_in
from keras_advrobust.interfaces import EvalData, EvalSpec, Metrics, Prediction, Signature
from keras_advrobust.io.images import allow_empty_batch, explain_rejection, read_batch
from keras_advrobust.io.input_keys import find_val_overlap
from keras_advrobust.io.problems import report_problems
from keras_advrobust.io.video import is_video
from keras_advrobust.prediction.streams import answer_of, named_records, or_failure
from keras_advrobust.utils.files import any_path
from keras_advrobust.utils.prefetch import batched, parallel_map, prefetch_batches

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
        self._batch_size = inference.batch_size(self.preprocessing.size)
        self.pgd = PGD(self.classifier, batch_size=self._batch_size)
        self._saliency = trace_for_any_batch(functools.partial(saliency, self.classifier))

    @classmethod
    def from_metadata(cls, network: keras.Model, metadata: dict[str, Any]) -> SliceClassifier:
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
        paths, problems = inputs.find_inputs(path)
        report_problems(problems)
        return paths

    def predict_files(self, paths: Sequence[Path]) -> Iterator[Prediction]:
        for batch in file_batches(paths, self.preprocessing, self._batch_size):
            readable = [item.images for item in batch if isinstance(item, Loaded)]
            if readable:
                logits = inference.logits_of(self.classifier, np.concatenate(readable))
                parts = iter(np.split(softmax(logits, -1), np.cumsum(list(map(len, readable)))))
            for item in batch:
                yield self._prediction(item, next(parts)) if isinstance(item, Loaded) else item

    def draw(self, images: np.ndarray) -> Image.Image:
        """A row for each of [N, H, W, 3]: it and its saliency, and both after an attack."""
        answers = inference.logits_of(self.classifier, images).argmax(1)
        attacked = self.pgd(images, answers, epsilon=self.epsilon).images
        rows: list[list[tuple[str, np.ndarray]]] = [[] for _ in images]
        for title, batch in ("Clean", images), (f"PGD {self.epsilon:g}/255", attacked):
            probabilities = softmax(inference.logits_of(self.classifier, batch), -1)
            maps = self._saliency(batch, probabilities.argmax(1)).numpy()
            for row, image, chances, heat in zip(rows, batch, probabilities, maps, strict=True):
                caption = f"{title}: {self.class_names[chances.argmax()]} {chances.max():.2f}"
                row += [(caption, image), ("Saliency", overlay(image, heat))]
        return draw_panels(rows)

    def evaluate(self, data: str | Path, split: str | None = None, **options: Any) -> Metrics:
        """The content of metrics.json. The options are `evaluation.Request`'s."""
        return evaluate({"model": self}, Request(data, split, **options)).as_metrics()

    def eval_spec(self) -> EvalSpec:
        return eval_spec(self.epsilon)

    def make_evaluator(self, data: EvalData) -> ClassificationEvaluator:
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
        problems += find_val_overlap(
            [keys for keys, _ in slices.inputs], data.validated_on, data.path
        )
        report_problems(problems)
        return ClassificationEvaluator(self.classifier, self._saliency, slices, problems)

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


def classifier_signatures(
    network: keras.Model, class_names: Sequence[str], preprocessing: Preprocessing
) -> dict[str, Signature]:
    image = tf.TensorSpec([*preprocessing.size, 3])
    # One graph serves every signature. As in prediction, a final softmax is not applied twice.
    logits_of = tf.function(
        Classifier(network).logits, [tf.TensorSpec([None, *image.shape])], autograph=False
    )
    compared = ["probabilities", "logits"]

    def classify(images: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = logits_of(images)
        names = tf.gather(list(class_names), tf.argmax(logits, -1))
        return {"probabilities": tf.nn.softmax(logits), "class_name": names, "logits": logits}

    def from_bytes(encoded: tf.Tensor) -> dict[str, tf.Tensor]:
        explain = functools.partial(explain_rejection, sixteen_bit_error=SIXTEEN_BIT_ERROR)
        images, errors = read_batch(encoded, preprocessing.from_bytes, explain)
        answers, is_read = classify(images), errors == ""
        # Not NaN, which a strict JSON parser would refuse along with the good rows.
        return {
            "probabilities": tf.where(is_read[:, None], answers["probabilities"], -1.0),
            "class_name": tf.where(is_read, answers["class_name"], ""),
            "logits": tf.where(is_read[:, None], answers["logits"], 0.0),
            "error": errors,
        }

    def classifying(prepare: Callable[[tf.Tensor], tf.Tensor], spec: tf.TensorSpec) -> Signature:
        def serve(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            return classify(tf.map_fn(prepare, inputs, fn_output_signature=image))

        return Signature(allow_empty_batch(serve, spec), spec, compared)

    encoded = tf.TensorSpec([None], tf.string, "image_bytes")
    pixels = tf.TensorSpec([None] * 4, tf.uint8, "pixels")
    hounsfield = tf.TensorSpec([None] * 3, tf.float32, "hounsfield")
    return {
        "serving_default": Signature(allow_empty_batch(from_bytes, encoded), encoded, compared),
        "pixels": classifying(preprocessing.from_pixels, pixels),
        "hounsfield": classifying(preprocessing.from_hounsfield, hounsfield),
    }


@dataclasses.dataclass
class Loaded:
    path: Path
    images: np.ndarray  # float32 [slices, height, width, 3] in [0, 1]
    slice_numbers: Sequence[int] | None  # of a volume


def file_batches(
    paths: Sequence[Path], preprocessing: Preprocessing, slices: int
) -> Iterator[list[Loaded | Prediction]]:
    """Whole inputs in order, enough to make `slices`. A bad file comes as its failed prediction."""
    return prefetch_batches(batched(_load_all(paths, preprocessing), slices, length=_slice_count))


def _load_all(paths: Sequence[Path], preprocessing: Preprocessing) -> Iterator[Loaded | Prediction]:
    load = functools.partial(or_failure, functools.partial(_load, preprocessing))
    # Telling a volume may mean opening the file. If that fails, loading will say so.
    for are_volumes, group in itertools.groupby(paths, lambda p: or_failure(is_volume, p) is True):
        if are_volumes:  # one on each thread would take gigabytes
            yield from map(load, group)
        else:
            yield from parallel_map(load, group, ahead=1, pixels=pixels_in)


def _load(preprocessing: Preprocessing, path: Path) -> Loaded:
    if is_video(path):
        raise UserError(f"{path} is a video. A CT classifier takes {INPUT_KINDS}.")
    opened = open_input(path, preprocessing)
    report_problems(opened.problems)
    numbers = opened.slice_numbers if is_volume(path) else None
    return Loaded(path, opened.images(preprocessing), numbers)


def _slice_count(item: Loaded | Prediction) -> int:
    return len(item.images) if isinstance(item, Loaded) else 0

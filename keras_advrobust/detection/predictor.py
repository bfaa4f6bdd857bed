"""A trained detector together with its classes, preprocessing and postprocessing."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from keras_advrobust.detection.data.datasets import open_for_evaluation
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.detection.drawing import draw_detections
from keras_advrobust.detection.evaluator import (
    DetectionEvaluator,
    eval_spec,
    shared_classes,
)
from keras_advrobust.detection.inference import (
    COCO_LIMIT,
    Inference,
    Prepared,
    detection_limit,
    make_signatures,
    stack,
    to_records,
    unbatch,
)
from keras_advrobust.detection.metrics import CocoScores
from keras_advrobust.detection.models.network import DetectionNetwork
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Condition, EvalData, EvalSpec, Prediction, Signature
from keras_advrobust.io.damage import require_complete_jpeg
from keras_advrobust.io.folders import list_input_files
from keras_advrobust.io.images import (
    FORMATS,
    is_image_name,
    read_image,
)
from keras_advrobust.io.input_keys import find_val_overlap
from keras_advrobust.io.problems import report_problems
from keras_advrobust.io.video import Frame, is_video, read_frames
from keras_advrobust.prediction.base import (
    BasePredictor,
    LoadedInput,
    named_records,
    record_or_raise,
)
from keras_advrobust.utils.runtime import without_tf32
from keras_advrobust.utils.terminal import log, track
from keras_advrobust.utils.validation import require_count

_LABEL_SUFFIXES = frozenset({".csv", ".json", ".txt", ".xml", ".yaml"})


@dataclasses.dataclass
class Detector(BasePredictor):
    """Finds objects in images of any size. An attribute that is set later applies from then on.

    Args:
        network: The plain network.
        classes: The data set's class ids and names, in the order of the network's outputs.
        image_size: The height and width of the network's input.
        score_threshold: Predictions and the export leave out detections that score less.
        max_detections: The limit per image in predictions and the export. Evaluation takes its
            limit from the test set, so that models are comparable, unless this is below 100.
        trained_on: The keys of the training images, which evaluation leaves out.
        validated_on: The keys of the validation images, about which evaluation warns.
        loss: Training's loss, "focal" or "quality". Attacks maximise it, and are weaker on another.
        anchors_per_box: Training's value, which attacks use for the same reason.
    """

    network: DetectionNetwork
    classes: dict[int, str]
    image_size: tuple[int, int]
    score_threshold: float = 0.3
    max_detections: int = COCO_LIMIT
    trained_on: set[str] = dataclasses.field(default_factory=set, repr=False)
    validated_on: set[str] = dataclasses.field(default_factory=set, repr=False)
    loss: str = "focal"
    anchors_per_box: int = 1

    def __post_init__(self) -> None:
        require_count("max_detections", self.max_detections)
        # Keeps the graphs for prediction and for scoring while the attributes stay the same.
        self._cached_inference = functools.lru_cache(2)(Inference)

    @property
    def inference(self) -> Inference:
        return self._inference()

    @classmethod
    def from_metadata(cls, network: DetectionNetwork, metadata: dict[str, Any]) -> Self:
        classes = {entry["id"]: entry["name"] for entry in metadata["classes"]}
        settings = metadata["score_threshold"], metadata["max_detections"]
        seen = set(metadata["trained_on"]), set(metadata["validated_on"])
        trained = {key: metadata[key] for key in ("loss", "anchors_per_box") if key in metadata}
        return cls(network, classes, tuple(metadata["image_size"]), *settings, *seen, **trained)

    def metadata(self) -> dict[str, Any]:
        return {
            "task": "detection",
            "classes": [{"id": key, "name": name} for key, name in self.classes.items()],
            "image_size": list(self.image_size),
            "score_threshold": self.score_threshold,
            "max_detections": self.max_detections,
            "trained_on": sorted(self.trained_on),
            "validated_on": sorted(self.validated_on),
            "loss": self.loss,
            "anchors_per_box": self.anchors_per_box,
        }

    def predict(self, source: str | Path | np.ndarray) -> Any:
        """Detects objects in uint8 RGB pixels [H, W, 3], an image file, a folder or a video.

        Returns:
            For one image, its detections, best first, each with `box` (ymin, xmin, ymax, xmax in
            the image's pixels), `score`, `class_id` and `class_name`. For a folder, the list of
            records in predictions.json. For a video, an iterator of them, one per frame.
        """
        if not isinstance(source, str | Path):
            prepared = self.inference.traced_prepare(_validate_pixels(np.asarray(source)))
            return self._predict_batch([prepared])[0]
        path = Path(source)
        predictions = self.predict_files(self.find_inputs(path))
        if path.is_dir():
            return list(named_records(path, predictions))
        first = next(predictions)
        record = record_or_raise(first)
        if is_video(path):
            return named_records(path, itertools.chain([first], predictions))
        return record["detections"]

    @staticmethod
    def find_inputs(path: Path) -> list[Path]:
        """A file itself, or the images and videos at any depth in a folder, except hidden ones."""
        if not path.is_dir():
            return [path]
        paths, problems = list_input_files(
            path,
            lambda file: is_image_name(file.name) or is_video(file),
            f"videos or {FORMATS} images",
            _LABEL_SUFFIXES,
        )
        report_problems(problems)
        return paths

    def predict_files(self, paths: Sequence[Path]) -> Iterator[Prediction]:
        limit, should_warn = self.max_detections, self.score_threshold > 0
        for prediction in super().predict_files(paths):
            if should_warn and len(prediction.record.get("detections", ())) == limit:
                should_warn = False
                log.warning(
                    f"{prediction.path} reaches the model's limit of {limit} detections, so it and "
                    "later images may hold more. Raise it with `max_detections`."
                )
            yield prediction

    @without_tf32()
    def score(self, dataset: DetectionSet) -> CocoScores:
        """Scores a set whose classes are this detector's."""
        inference = self._inference(dataset)
        found = DetectionEvaluator(inference, dataset).predict_all(Condition())
        found = track(found, "Evaluating", len(dataset))
        return CocoScores(dataset, found, inference.max_detections)

    def eval_spec(self) -> EvalSpec:
        return eval_spec()

    def make_evaluator(self, data: EvalData) -> DetectionEvaluator:
        whole = open_for_evaluation(data.path, data.split, data.images, data.trained_on)
        overlap = find_val_overlap([x.keys for x in whole.images], data.validated_on, data.path)
        dataset, channels = shared_classes(whole.with_warnings(overlap), self.classes)
        inference = self._inference(dataset).restricted_to(channels)
        return DetectionEvaluator(inference, dataset, self.score_threshold)

    def signatures(self) -> Mapping[str, Signature]:
        return make_signatures(self.inference, self.classes, self.score_threshold)

    def _inference(self, scored_set: DetectionSet | None = None) -> Inference:
        limit, (height, width) = self.max_detections, self.image_size
        require_count("max_detections", limit)
        if scored_set is not None and limit >= COCO_LIMIT:
            limit = detection_limit(scored_set)
        return self._cached_inference(
            self.network, (height, width), len(self.classes), limit, self.loss, self.anchors_per_box
        )

    def _load(self, path: Path) -> Iterable[LoadedInput]:
        if is_video(path):
            return (self._prepare(path, pixels, frame) for frame, pixels in read_frames(path))
        pixels = read_image(path).numpy()
        require_complete_jpeg(path, path.read_bytes())
        return [self._prepare(path, pixels)]

    def _is_large(self, path: Path) -> bool:
        return is_video(path)

    def _predict_batch(self, rows: list[Prepared]) -> list[list[dict[str, Any]]]:
        batch = self.inference.traced_detect(stack(rows), self.score_threshold)
        return [to_records(found, self.classes, self.score_threshold) for found in unbatch(batch)]

    def _prepare(self, path: Path, pixels: np.ndarray, frame: Frame | None = None) -> LoadedInput:
        height, width, _ = pixels.shape

        def make_prediction(outputs: list[Any]) -> Prediction:
            time = {"frame": frame.number, "seconds": round(frame.seconds, 6)} if frame else {}
            record = {**time, "height": height, "width": width, "detections": outputs[0]}
            return Prediction(path, record, lambda: draw_detections(pixels, outputs[0]), frame)

        return LoadedInput([self.inference.traced_prepare(pixels)], make_prediction, height * width)


def _validate_pixels(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[-1] != 3 or not pixels.size:
        raise UserError(
            f"An image must be uint8 RGB [height, width, 3], not {pixels.dtype} {pixels.shape}."
        )
    return pixels

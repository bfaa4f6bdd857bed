"""A trained network together with its classes, preprocessing and postprocessing."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.splits import open_for_evaluation
from keras_advrobust.detection.detection_limit import COCO_LIMIT, detection_limit
from keras_advrobust.detection.exam import CONVENTIONS, DetectionExam
from keras_advrobust.detection.file_detection import FileDetection, find_inputs
from keras_advrobust.detection.inference import Inference
from keras_advrobust.detection.metrics import CocoScores
from keras_advrobust.detection.network import DetectionNetwork
from keras_advrobust.detection.scoring import Scorer
from keras_advrobust.detection.signatures import detector_signatures
from keras_advrobust.detection.transfer import shared_classes
from keras_advrobust.errors import UserError
from keras_advrobust.evaluation import Request, evaluate
from keras_advrobust.exam import Cell, Conventions, ExamData
from keras_advrobust.input_keys import validation_overlap
from keras_advrobust.interfaces import Metrics, Prediction, Signature
from keras_advrobust.prediction.streams import answer_of, named_records
from keras_advrobust.prediction.video import is_video
from keras_advrobust.settings import require_count
from keras_advrobust.terminal import track
from keras_advrobust.tf32 import without_tf32


@dataclasses.dataclass
class Detector:
    """Finds objects in images of any size. An attribute that is set later applies from then on.

    Args:
        network: The plain network.
        classes: The data set's class ids and names, in the order of the network's outputs.
        image_size: The height and width that the network sees.
        score_threshold: Predictions and the export leave out anything that scores less.
        max_detections: Per image, in predictions and the export. Scoring takes the test set's
            `detection_limit`, so that models compare, unless this is below 100.
        trained_on: The keys of the training images, which evaluation leaves out.
        validated_on: The keys of those that chose this model, of which evaluation warns.
        loss: "focal" or "quality". Attacks raise the loss that training lowered: on another they
            are weaker.
        anchors_per_box: Training's, for the same reason.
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
        inference = self._inference()
        self._files, self._scorer = FileDetection(inference), Scorer(inference)

    def _inference(self) -> Inference:
        require_count("max_detections", self.max_detections)
        height, width = self.image_size
        return Inference(
            self.network,
            (height, width),
            len(self.classes),
            self.max_detections,
            self.loss,
            self.anchors_per_box,
        )

    def _scoring_inference(self, dataset: DetectionSet) -> Inference:
        inference = self._inference()
        if inference.max_detections < COCO_LIMIT:
            return inference
        return dataclasses.replace(inference, max_detections=detection_limit(dataset))

    def _file_detection(self) -> FileDetection:
        """Its graphs are kept for as long as the attributes stay the same."""
        if (inference := self._inference()) != self._files.inference:
            self._files = FileDetection(inference)
        return self._files

    @classmethod
    def from_metadata(cls, network: DetectionNetwork, metadata: dict[str, Any]) -> "Detector":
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
            records in predictions.json. For a video, an iterator of them, one a frame.
        """
        if not isinstance(source, str | Path):
            pixels = _checked(np.asarray(source))
            return self._file_detection().in_pixels(pixels, self.classes, self.score_threshold)
        path = Path(source)
        predictions = self.predict_files(self.find_inputs(path))
        if path.is_dir():
            return list(named_records(path, predictions))
        first = next(predictions)
        answer = answer_of(first)
        if is_video(path):
            return named_records(path, itertools.chain([first], predictions))
        return answer["detections"]

    def find_inputs(self, path: Path) -> list[Path]:
        return find_inputs(path)

    def predict_files(self, paths: Sequence[Path]) -> Iterator[Prediction]:
        return self._file_detection().in_files(paths, self.classes, self.score_threshold)

    @without_tf32()
    def score(self, dataset: DetectionSet) -> CocoScores:
        """Scores a set whose classes are this detector's."""
        if (inference := self._scoring_inference(dataset)) != self._scorer.inference:
            self._scorer = Scorer(inference)
        found = track(self._scorer.detect_all(dataset, Cell()), "Evaluating", len(dataset))
        return CocoScores(dataset, found, inference.max_detections)

    def evaluate(self, data: str | Path, split: str | None = None, **options: Any) -> Metrics:
        """The content of metrics.json. The options are `evaluation.Request`'s."""
        return evaluate({"model": self}, Request(data, split, **options)).as_metrics()

    def conventions(self) -> Conventions:
        return CONVENTIONS

    def open_exam(self, data: ExamData) -> DetectionExam:
        whole = open_for_evaluation(data.path, data.split, data.images, data.trained_on)
        overlap = validation_overlap([x.keys for x in whole.images], data.validated_on, data.path)
        whole = whole.with_remarks(overlap)
        dataset, channels = shared_classes(whole, self.classes)
        scorer = Scorer(self._scoring_inference(dataset).restricted_to(channels))
        return DetectionExam(scorer, dataset, self.score_threshold)

    def signatures(self) -> Mapping[str, Signature]:
        return detector_signatures(self._inference(), self.classes, self.score_threshold)


def _checked(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[-1] != 3 or not pixels.size:
        raise UserError(
            f"An image must be uint8 RGB [height, width, 3], not {pixels.dtype} {pixels.shape}."
        )
    return pixels

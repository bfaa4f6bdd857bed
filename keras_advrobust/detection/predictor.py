"""A trained network together with its classes, preprocessing and postprocessing."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advrobust.detection.data.datasets import open_for_evaluation
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.detection.drawing import draw_detections
from keras_advrobust.detection.evaluator import (
    EVAL_SPEC,
    DetectionEvaluator,
    Scorer,
    batch_size,
    shared_classes,
)
from keras_advrobust.detection.inference import (
    COCO_LIMIT,
    Inference,
    Prepared,
    best_candidates,
    describe,
    detection_limit,
    unbatch,
)
from keras_advrobust.detection.metrics import CocoScores
from keras_advrobust.detection.models.network import DetectionNetwork
from keras_advrobust.errors import UserError
from keras_advrobust.evaluation import Request, evaluate
from keras_advrobust.evaluation.batching import pixels_in
from keras_advrobust.interfaces import Condition, EvalData, EvalSpec, Metrics, Prediction, Signature
from keras_advrobust.io.damage import require_complete_jpeg
from keras_advrobust.io.folders import list_input_files
from keras_advrobust.io.images import (
    FORMATS,
    allow_empty_batch,
    decode_image,
    explain_rejection,
    is_image_name,
    read_batch,
    read_image,
)
from keras_advrobust.io.input_keys import find_val_overlap
from keras_advrobust.io.problems import report_problems
from keras_advrobust.io.video import Frame, is_video, read_frames
from keras_advrobust.prediction.streams import answer_of, named_records, or_failure
from keras_advrobust.utils.prefetch import batched, parallel_map, prefetch_batches
from keras_advrobust.utils.runtime import without_tf32
from keras_advrobust.utils.terminal import log, track
from keras_advrobust.utils.validation import require_count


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
    def from_metadata(cls, network: DetectionNetwork, metadata: dict[str, Any]) -> Detector:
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
        found = track(self._scorer.detect_all(dataset, Condition()), "Evaluating", len(dataset))
        return CocoScores(dataset, found, inference.max_detections)

    def evaluate(self, data: str | Path, split: str | None = None, **options: Any) -> Metrics:
        """The content of metrics.json. The options are `evaluation.Request`'s."""
        return evaluate({"model": self}, Request(data, split, **options)).as_metrics()

    def eval_spec(self) -> EvalSpec:
        return EVAL_SPEC

    def make_evaluator(self, data: EvalData) -> DetectionEvaluator:
        whole = open_for_evaluation(data.path, data.split, data.images, data.trained_on)
        overlap = find_val_overlap([x.keys for x in whole.images], data.validated_on, data.path)
        whole = whole.with_warnings(overlap)
        dataset, channels = shared_classes(whole, self.classes)
        scorer = Scorer(self._scoring_inference(dataset).restricted_to(channels))
        return DetectionEvaluator(scorer, dataset, self.score_threshold)

    def signatures(self) -> Mapping[str, Signature]:
        return detector_signatures(self._inference(), self.classes, self.score_threshold)


def _checked(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[-1] != 3 or not pixels.size:
        raise UserError(
            f"An image must be uint8 RGB [height, width, 3], not {pixels.dtype} {pixels.shape}."
        )
    return pixels


def detector_signatures(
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
        found = inference.finish(candidates, batch["scale"], batch["size"], score_threshold)
        kept = (found["scores"] >= score_threshold) & (found["scores"] > 0) & is_read[:, None]
        ids = tf.gather(tf.constant(list(classes), tf.int64), found["classes"])
        names = tf.gather(list(classes.values()), found["classes"])
        return {
            "detection_boxes": tf.where(kept[..., None], found["boxes"], 0.0),
            "detection_scores": tf.where(kept, found["scores"], 0.0),
            "detection_classes": tf.where(kept, ids, -1),
            "detection_class_names": tf.where(kept, names, ""),
            # A bad image must not pass for one with nothing in it.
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

    encoded = tf.TensorSpec([None], tf.string, "image_bytes")
    pixels = tf.TensorSpec([None, None, None, 3], tf.uint8, "pixels")
    compared = ["detection_scores"]  # boxes whose scores all but tie may change places
    return {
        "serving_default": Signature(allow_empty_batch(from_bytes, encoded), encoded, compared),
        "pixels": Signature(allow_empty_batch(from_pixels, pixels), pixels, compared),
        "raw": Signature(
            allow_empty_batch(network, canvases), canvases, ["class_logits", "box_codes"]
        ),
    }


_LABEL_SUFFIXES = frozenset({".csv", ".json", ".txt", ".xml", ".yaml"})


def find_inputs(path: Path) -> list[Path]:
    """A file itself, or the images and videos at any depth in a folder, without hidden ones."""
    if not path.is_dir():
        return [path]
    inputs, problems = list_input_files(
        path,
        lambda file: is_image_name(file.name) or is_video(file),
        f"videos or {FORMATS} images",
        _LABEL_SUFFIXES,
    )
    report_problems(problems)
    return inputs


@dataclasses.dataclass
class _Loaded:
    path: Path
    pixels: np.ndarray
    prepared: Prepared
    frame: Frame | None


class FileDetection:
    """Holds the two graphs, which serve images and batches of every size."""

    def __init__(self, inference: Inference) -> None:
        self.inference = inference
        self._batch_size = batch_size(inference.image_size)
        pixels = tf.TensorSpec([None, None, 3], tf.uint8)
        batch = {
            "canvas": tf.TensorSpec([None, *inference.image_size, 3]),
            "scale": tf.TensorSpec([None, 2]),
            "size": tf.TensorSpec([None, 2]),
        }
        self._prepare = tf.function(inference.prepare, [pixels], autograph=False)
        self._detect = tf.function(inference.detect, [batch, tf.TensorSpec([])], autograph=False)

    def in_pixels(
        self, pixels: np.ndarray, classes: dict[int, str], score_threshold: float
    ) -> list[dict[str, Any]]:
        """From uint8 RGB [H, W, 3]."""
        return next(self._in_prepared([self._prepare(pixels)], classes, score_threshold))

    def in_files(
        self, paths: Sequence[Path], classes: dict[int, str], score_threshold: float
    ) -> Iterator[Prediction]:
        limit, has_warned = self.inference.max_detections, False
        batches = batched(self._load_all(paths), self._batch_size, _pixels_held)
        for batch in prefetch_batches(batches):
            readable = [item.prepared for item in batch if isinstance(item, _Loaded)]
            found = self._in_prepared(readable, classes, score_threshold)
            for item in batch:
                if not isinstance(item, _Loaded):
                    yield item
                    continue
                detections = next(found)
                if len(detections) == limit and score_threshold > 0 and not has_warned:
                    has_warned = True
                    log.warning(
                        f"{item.path} reaches the model's limit of {limit} detections, so it and "
                        "later images may hold more. Raise it with --max_detections."
                    )
                yield _prediction(item, detections)

    def _in_prepared(
        self, images: list[Prepared], classes: dict[int, str], score_threshold: float
    ) -> Iterator[list[dict[str, Any]]]:
        batch = tf.nest.map_structure(lambda *rows: tf.stack(rows), *images)
        for found in unbatch(self._detect(batch, score_threshold)):
            yield describe(found, classes, score_threshold)

    def _load_all(self, paths: Sequence[Path]) -> Iterator[_Loaded | Prediction]:
        for are_videos, group in itertools.groupby(paths, is_video):
            if are_videos:
                yield from itertools.chain.from_iterable(map(self._load_video, group))
            else:
                load = functools.partial(or_failure, self._load_image)
                yield from parallel_map(load, group, self._batch_size, pixels_in)

    def _load_image(self, path: Path) -> _Loaded:
        pixels = read_image(path)
        require_complete_jpeg(path, path.read_bytes())
        return _Loaded(path, pixels.numpy(), self._prepare(pixels), None)

    def _load_video(self, path: Path) -> Iterator[_Loaded | Prediction]:
        frames = or_failure(read_frames, path)
        if isinstance(frames, Prediction):
            yield frames
            return
        for frame, pixels in frames:
            yield _Loaded(path, pixels, self._prepare(pixels), frame)


def _pixels_held(item: _Loaded | Prediction) -> int:
    return math.prod(item.pixels.shape[:2]) if isinstance(item, _Loaded) else 0


def _prediction(loaded: _Loaded, detections: list[dict[str, Any]]) -> Prediction:
    frame, (height, width, _) = loaded.frame, loaded.pixels.shape
    place = {"frame": frame.number, "seconds": round(frame.seconds, 6)} if frame else {}
    record = {**place, "height": height, "width": width, "detections": detections}
    draw = functools.partial(draw_detections, loaded.pixels, detections)
    return Prediction(loaded.path, record, draw, frame)

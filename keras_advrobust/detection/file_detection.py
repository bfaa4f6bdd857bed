"""Detects objects in image files and videos, which are decoded while the network runs."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advrobust.detection.drawing import draw_detections
from keras_advrobust.detection.inference import Inference, Prepared, describe, unbatch
from keras_advrobust.detection.scoring import batch_size
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.evaluation.batching import pixels_in
from keras_advrobust.interfaces import Frame, Prediction
from keras_advrobust.prediction.streams import in_background, or_failure
from keras_advrobust.prediction.video import is_video, read_frames
from keras_advrobust.prefetch import in_lists, map_ahead
from keras_advrobust.reading.damage import require_complete
from keras_advrobust.reading.folders import visible_files
from keras_advrobust.reading.images import FORMATS, is_image_name, read_image
from keras_advrobust.terminal import log

_LABEL_SUFFIXES = frozenset({".csv", ".json", ".txt", ".xml", ".yaml"})


def find_inputs(path: Path) -> list[Path]:
    """A file itself, or the images and videos at any depth in a folder, without hidden ones."""
    if not path.is_dir():
        return [path]
    inputs, others = [], []
    for place, names in visible_files(path):
        for file in (place / name for name in names):
            if is_image_name(file.name) or is_video(file):
                inputs.append(file)
            elif file.suffix.lower() not in _LABEL_SUFFIXES:
                others.append(file)
    if not inputs:
        raise UserError(f"{path} holds no video and no {FORMATS} image. Check the path.")
    if others:
        log.warning(
            f"{len(others)} files are left out, as neither a video nor a {FORMATS} image: "
            f"{first_few(sorted(others))}."
        )
    return sorted(inputs, key=lambda file: file.parts)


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
        for batch in in_background(in_lists(self._load_all(paths), self._batch_size, _pixels_held)):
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
                yield from map_ahead(load, group, self._batch_size, pixels_in)

    def _load_image(self, path: Path) -> _Loaded:
        pixels = read_image(path)
        require_complete(path, path.read_bytes())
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

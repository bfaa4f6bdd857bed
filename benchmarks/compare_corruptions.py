"""Compares the corruptions with those of imagecorruptions-imaug, each on one thread.

    python benchmarks/compare_corruptions.py speed  --peer_python=P --photos=DIR
    python benchmarks/compare_corruptions.py pixels --peer_python=P --photos=DIR
    python benchmarks/compare_corruptions.py mpc    --peer_python=P --model_dir=RUN --data=PATH

P is the Python of an environment with that package and its dependencies. Prints JSON lines, and
fails if we take over a fifth of its time, if a deterministic corruption is over 1 level from it
or a random one's statistics are outside its spread over seeds, or if mPC is over 1 point from it.
"""

import dataclasses
import itertools
import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
from absl import app, flags
from corruptions_peer import DETERMINISTIC, error_statistics

import keras_advrobust
from keras_advrobust.corruptions import NAMES, SEVERITIES, corrupt
from keras_advrobust.detection.data.datasets import open_for_evaluation
from keras_advrobust.detection.metrics import CocoScores
from keras_advrobust.io.images import decode_image, list_images, read_image

PEER_PYTHON = flags.DEFINE_string("peer_python", None, "Python with the peer.", required=True)
PHOTOS = flags.DEFINE_string("photos", None, "speed, pixels: a folder of photographs.")
SEEDS = flags.DEFINE_integer("seeds", 40, "pixels: the seeds for each random corruption.")
MODEL_DIR = flags.DEFINE_string("model_dir", None, "mpc: a detector's run folder.")
DATA = flags.DEFINE_string("data", None, "mpc: a detection data set.")
SPLIT = flags.DEFINE_string("split", None, "mpc: its split.")
MAX_IMAGES = flags.DEFINE_integer("max_images", 3, "How many images to use.")

CONDITIONS = list(itertools.product(NAMES, SEVERITIES))

Corrupter = Callable[[np.ndarray, str, int, int], tuple[np.ndarray, float]]
"""Takes the arguments of `corrupt`. Returns the image and the CPU seconds taken."""


def ours(image: np.ndarray, name: str, severity: int, seed: int) -> tuple[np.ndarray, float]:
    started = time.process_time()
    return corrupt(image, name, severity, seed), time.process_time() - started


def photos() -> list[np.ndarray]:
    paths = list_images(Path(PHOTOS.value))[: MAX_IMAGES.value]
    return [read_image(path).numpy() for path in paths]


def compare_speed(sides: Sequence[Corrupter]) -> bool:
    """CPU seconds for the 75 versions of a 640×480 photograph, after one round to warm up."""
    images = [cv2.resize(photo, (640, 480)) for photo in photos()]
    seconds = np.array(
        [
            [[side(image, *each, seed)[1] for each in CONDITIONS] for side in sides]
            for seed, image in enumerate([images[0], *images])
        ]
    )[1:].mean(axis=0)
    by_name = seconds.reshape(2, len(NAMES), -1).sum(axis=2)
    for name, (own, peer) in zip([*NAMES, "all"], [*by_name.T, by_name.sum(axis=1)], strict=True):
        print(json.dumps({"corruption": name, "ours_s": own, "peer_s": peer, "ratio": own / peer}))
    return seconds[0].sum() <= seconds[1].sum() / 5


def compare_pixels(sides: Sequence[Corrupter]) -> bool:
    """For each corruption, the largest gap over all photographs and severities."""

    def levels_apart(image: np.ndarray, name: str, severity: int) -> float:
        return cv2.absdiff(*(side(image, name, severity, 0)[0] for side in sides)).mean()

    def spreads_apart(image: np.ndarray, name: str, severity: int) -> float:
        seeds = range(SEEDS.value)
        own, peer = (
            np.array([error_statistics(image, side(image, name, severity, n)[0]) for n in seeds])
            for side in sides
        )
        return np.max(np.abs(own.mean(axis=0) - peer.mean(axis=0)) / peer.std(axis=0, ddof=1))

    images, gaps = photos(), []
    for name in NAMES:
        measure = levels_apart if name in DETERMINISTIC else spreads_apart
        gaps.append(max(measure(image, name, level) for image in images for level in SEVERITIES))
        print(json.dumps({"corruption": name, measure.__name__: gaps[-1]}), flush=True)
    return max(gaps) <= 1


def compare_mpc(sides: Sequence[Corrupter]) -> bool:
    """A detector's mPC on the same images, corrupted by each side."""
    detector = keras_advrobust.load(MODEL_DIR.value)
    detector = dataclasses.replace(detector, score_threshold=0.0)
    dataset = open_for_evaluation(Path(DATA.value), SPLIT.value, None, detector.trained_on)
    dataset = dataset.subset(range(len(dataset))[: MAX_IMAGES.value], dataset.origin)
    dataset = dataset.with_classes(detector.classes)
    images = [decode_image(encoded).numpy() for _, encoded in dataset.source.read()]

    def detect(image: np.ndarray) -> dict[str, np.ndarray]:
        found = detector.predict(image)
        return {
            "boxes": np.reshape([item["box"] for item in found], (-1, 4)),
            "scores": np.array([item["score"] for item in found]),
            "classes": np.array([list(detector.classes).index(item["class_id"]) for item in found]),
        }

    seeds = itertools.count()

    def average_precision(side: Corrupter, name: str, severity: int) -> float:
        found = (detect(side(image, name, severity, next(seeds))[0]) for image in images)
        return CocoScores(dataset, found).as_metrics()["clean"]["AP"]

    rows = []
    for name in NAMES:
        own, peer = (
            np.mean([average_precision(side, name, severity) for severity in SEVERITIES])
            for side in sides
        )
        print(json.dumps({"corruption": name, "ours_AP": own, "peer_AP": peer}), flush=True)
        rows.append((own, peer))
    own, peer = np.mean(rows, axis=0)
    print(json.dumps({"images": len(images), "ours_mPC": own, "peer_mPC": peer}))
    return abs(own - peer) <= 0.01


def main(arguments: Sequence[str]) -> None:
    comparisons = {"speed": compare_speed, "pixels": compare_pixels, "mpc": compare_mpc}
    if len(arguments) != 2 or arguments[1] not in comparisons:
        raise app.UsageError(f"Name one comparison: {', '.join(comparisons)}.")
    cv2.setNumThreads(1)
    command = [PEER_PYTHON.value, str(Path(__file__).with_name("corruptions_peer.py"))]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as process:

        def peer(*call: object) -> tuple[np.ndarray, float]:
            assert process.stdin
            assert process.stdout
            pickle.dump(call, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        if not comparisons[arguments[1]]([ours, peer]):
            sys.exit("Outside the limit.")


if __name__ == "__main__":
    app.run(main)

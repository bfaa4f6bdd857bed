"""Large images are worked on a few at a time. Here the bound is small instead."""

import threading
import time

import numpy as np
import pytest
from PIL import Image

from keras_advrobust import classification, detection
from keras_advrobust.detection import Detector
from keras_advrobust.utils import prefetch
from tests.evaluation.toys import SIZE, Patches, brightness_model, write_boxes, write_slices

AREA = 16 * 16


@pytest.fixture(autouse=True)
def _two_images_at_a_time(monkeypatch):
    monkeypatch.setattr(prefetch, "_THREADS", 8)
    monkeypatch.setattr(prefetch, "PIXELS_IN_FLIGHT", 2 * AREA, raising=False)


def watch(monkeypatch, module, name):
    """A list that gets, at each call of the function, the number of calls that are running."""
    function, running, counts = getattr(module, name), set(), []

    def watched(*arguments):
        running.add(threading.get_ident())
        counts.append(len(running))
        time.sleep(0.05)
        running.remove(threading.get_ident())
        return function(*arguments)

    monkeypatch.setattr(module, name, watched)
    return counts


def detector():
    return Detector(Patches(2), {0: "a", 1: "b"}, SIZE)


def test_an_item_over_the_bound_is_made_alone():
    taken, held = [], []

    def pixels(size):
        taken.append(size)
        return size * AREA

    sizes = [1, 1, 1, 5, 1, 1]
    for number, size in enumerate(prefetch.parallel_map(lambda size: size, sizes, 8, pixels)):
        assert size == sizes[number]
        held.append(len(taken) - number)
    assert held == [3, 3, 2, 2, 2, 1]  # with the one that waits its turn
    assert list(prefetch.batched(sizes, 4, pixels)) == [[1, 1], [1, 5], [1, 1]]


def test_a_detectors_corruptions(tmp_path, monkeypatch):
    counts = watch(monkeypatch, detection.evaluator, "corrupt")
    detector().evaluate(write_boxes(tmp_path, 8), "all", corruptions=["fog"], severities=[1])
    assert len(counts) == 8
    assert max(counts) <= 2


def test_a_classifiers_corruptions(tmp_path, monkeypatch):
    counts = watch(monkeypatch, classification.evaluator, "open_input")
    index = write_slices(tmp_path, [[60, 70, 80, 90], [160, 170, 180, 190]], side=16)
    brightness_model().evaluate(index, attacks=[], corruptions=["fog"], severities=[1])
    assert len(counts) == 8
    assert max(counts) <= 2


def test_a_detectors_predictions(tmp_path, monkeypatch):
    write_boxes(tmp_path, 16)
    model, counts = detector(), watch(monkeypatch, detection.predictor, "read_image")
    ahead = []
    for number, _ in enumerate(model.predict_files(model.find_inputs(tmp_path))):
        ahead.append(len(counts) - number)
    assert len(ahead) == 16
    assert max(counts) <= 2
    assert max(ahead) <= 6  # this batch, the next, and those being decoded


@pytest.mark.parametrize(("suffix", "options"), [("png", {}), ("tif", {"compression": "tiff_lzw"})])
def test_a_classifiers_predictions(suffix, options, tmp_path, monkeypatch):
    for number in range(8):
        image = Image.fromarray(np.full((16, 16), number, np.uint8))
        image.save(tmp_path / f"{number}.{suffix}", **options)
    counts = watch(monkeypatch, classification.predictor, "open_input")
    assert len(brightness_model().predict(tmp_path)) == 8
    assert max(counts) <= 2

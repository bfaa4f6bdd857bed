"""Larger images go in smaller batches, and the metrics stay the same."""

import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.classification import inference as ct_inference
from keras_advrobust.detection import Detector
from keras_advrobust.detection import inference as detection_inference
from tests.evaluation.toys import SIDE, SIZE, Patches, brightness_model, write_boxes, write_slices


def watch_batches(network, monkeypatch):
    """A variable that holds the largest batch that the network has run on."""
    largest, call = tf.Variable(0), network.call

    def watched(images, **options):
        largest.assign(tf.maximum(largest, tf.shape(images)[0]))
        return call(images)

    monkeypatch.setattr(network, "call", watched)
    return largest


def assert_same_metrics(actual, expected):
    for metrics in actual, expected:
        for attack in metrics["attacks"].values():
            attack["notes"]["settings"].pop("batch_size", None)
    assert tf.nest.flatten(actual) == pytest.approx(tf.nest.flatten(expected), abs=1e-6)


@pytest.mark.parametrize(
    ("side", "clean", "attacked"),
    [(128, 4, 4), (512, 4, 4), (640, 4, 2), (1024, 4, 1), (1536, 1, 1)],
)
def test_a_detectors_batches(side, clean, attacked):
    assert detection_inference.batch_size((side, side)) == clean
    assert detection_inference.batch_size((side, side), is_attacked=True) == attacked


def test_a_classifiers_batches():
    assert [ct_inference.batch_size((side, side)) for side in (32, 224, 512)] == [64, 64, 12]


def test_a_detector_respects_the_pixel_limit(tmp_path, monkeypatch):
    data, weights = write_boxes(tmp_path, images=7), Patches(2).get_weights()

    def measure():
        detector = Detector(Patches(2), {0: "a", 1: "b"}, SIZE)
        detector.network.set_weights([0.2 * weight for weight in weights])
        largest = watch_batches(detector.network, monkeypatch)
        metrics = detector.evaluate(data, "all", attacks=["pgd"])
        assert len(detector.predict(tmp_path)) == 7
        return metrics, largest.numpy()

    expected, largest = measure()
    assert largest == 4
    assert expected["clean"]["AP"] > 0
    monkeypatch.setattr(detection_inference, "_MAX_PIXELS", 2 * np.prod(SIZE))
    monkeypatch.setattr(detection_inference, "_MAX_ATTACKED_PIXELS", 1)
    actual, largest = measure()
    assert largest == 2
    assert_same_metrics(actual, expected)


def test_a_classifier_respects_the_pixel_limit(tmp_path, monkeypatch):
    index = write_slices(tmp_path, [[60, 110, 123, 126], [134, 139, 200]])

    def measure():
        model = brightness_model()
        largest = watch_batches(model.network, monkeypatch)
        metrics = model.evaluate(index, attacks=["pgd", "square"], queries=5)
        assert len(model.predict(tmp_path)) == 7
        return metrics, largest.numpy()

    expected, largest = measure()
    assert largest == 7
    monkeypatch.setattr(ct_inference, "_MAX_PIXELS", 3 * SIDE**2)
    actual, largest = measure()
    assert largest == 3
    assert_same_metrics(actual, expected)

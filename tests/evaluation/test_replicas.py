"""An odd number of images on two replicas gives the metrics of one device."""

import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.attacks.classifier import trace_for_any_batch
from keras_advrobust.detection import Detector
from tests.evaluation.toys import SIZE, Patches, brightness_model, write_boxes, write_slices


def assert_same(actual, expected):
    tf.nest.assert_same_structure(actual, expected)
    assert tf.nest.flatten(actual) == pytest.approx(tf.nest.flatten(expected), abs=1e-6)


def test_each_replica_gets_its_part_of_any_batch_from_one_trace(two_replicas):
    traces = []

    @trace_for_any_batch
    def replica_of(rows):
        traces.append(None)
        return 0 * rows + tf.distribute.get_replica_context().replica_id_in_sync_group

    with two_replicas.scope():
        parts = [replica_of(tf.range(size)).numpy().tolist() for size in (5, 1, 2)]
    assert parts == [[0, 0, 0, 1, 1], [0], [0, 1]]
    assert len(traces) == 2  # one for each replica
    assert replica_of(tf.range(3)).numpy().tolist() == [0, 0, 0]


def test_a_detector(two_replicas, tmp_path):
    data, weights = write_boxes(tmp_path, images=11), Patches(2).get_weights()

    def measure():
        detector = Detector(Patches(2), {0: "a", 1: "b"}, SIZE)
        detector.network.set_weights([0.2 * weight for weight in weights])
        options = {"corruptions": ["shot_noise"], "severities": [3], "attacks": ["pgd"]}
        return detector.evaluate(data, "all", **options)

    expected = measure()
    assert expected["clean"]["AP"] > expected["attacks"]["pgd"]["AP"] > 0
    with two_replicas.scope():
        assert_same(measure(), expected)


@pytest.mark.slow
def test_a_classifier_under_every_kind_of_attack(two_replicas, tmp_path):
    index = write_slices(tmp_path, np.split(np.array([60, 110, 123, 126, 134, 139, 200]), [4]))
    options = {"attacks": ["mim", "autoattack"], "attack_steps": 5, "queries": 5}
    expected = brightness_model().evaluate(index, **options)
    assert expected["attacks"]["autoattack"]["accuracy"] == 4 / 7
    with two_replicas.scope():
        assert_same(brightness_model().evaluate(index, **options), expected)

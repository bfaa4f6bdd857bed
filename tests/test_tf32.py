"""A CPU has no TF32, so these watch the setting at the moments when a GPU's kernels read it."""

import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.attacks import PGD, check_gradient_masking
from keras_advrobust.detection import Detector
from keras_advrobust.evaluation import Request, evaluate
from keras_advrobust.interfaces import EvalData
from keras_advrobust.utils.runtime import without_tf32
from tests.evaluation.toys import SIDE, SIZE, Patches, brightness_model, write_boxes
from tests.training.toy_task import ToyTask, run_toy

is_on = tf.config.experimental.tensor_float_32_execution_enabled


def watch(network, monkeypatch):
    """A list that gains the setting whenever the network runs, in a graph or not."""
    seen, call = [], network.call

    def watched(images, **_):
        tf.numpy_function(lambda: seen.append(is_on()), [], [])
        return call(images)

    monkeypatch.setattr(network, "call", watched)
    return seen


def test_evaluation_and_its_gallery_turn_it_off(tmp_path, monkeypatch):
    data, detector = write_boxes(tmp_path, images=3), Detector(Patches(2), {0: "a", 1: "b"}, SIZE)
    seen = watch(detector.network, monkeypatch)
    evaluate({"model": detector}, Request(data, "all", attacks=["fgsm"])).draw_gallery()
    detector.score(detector.make_evaluator(EvalData(data, "all")).dataset)
    assert set(seen) == {False}
    assert is_on()


def test_attacks_and_their_checks_turn_it_off(monkeypatch):
    network, images = brightness_model().network, np.full((2, SIDE, SIDE, 3), 0.49)
    seen = watch(network, monkeypatch)
    PGD(network)(images, [0, 1])
    check_gradient_masking(network, images, [0, 1])
    assert set(seen) == {False}
    assert is_on()


def test_validation_turns_it_off_and_training_keeps_it(tmp_path, monkeypatch):
    task = ToyTask()
    seen = watch(task.network, monkeypatch)
    run_toy(tmp_path, steps=4, task=task)
    assert seen[-6:] == [True, True, False] * 2
    assert is_on()


def test_the_users_own_setting_comes_back_even_after_an_error():
    with without_tf32():
        with without_tf32():
            pass
        assert not is_on()
    with pytest.raises(KeyError), without_tf32():
        raise KeyError
    assert is_on()

import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.detection import DetectionLoss, QualityLoss
from tests.detection import plain


def values_and_gradients(function, outputs, targets):
    with tf.GradientTape() as tape:
        tape.watch(outputs)
        losses = function(outputs, targets)
        total = tf.reduce_sum(tf.add_n(losses) * [1, 2, 3])
    return [*losses, *tape.gradient(total, outputs).values()]


@pytest.fixture
def targets():
    return {
        "classes": tf.random.uniform([3, 50], -1, 4, tf.int32),
        "boxes": tf.random.normal([3, 50, 4], stddev=0.1),
    }


@pytest.mark.parametrize("gamma", [1.5, 2.0])
def test_closed_form_equals_the_textbook_formula(gamma, targets):
    outputs = {
        "class_logits": tf.random.normal([3, 50, 4], stddev=3),
        "box_codes": tf.random.normal([3, 50, 4], stddev=0.1),
    }
    loss = DetectionLoss(gamma=gamma)
    normalizer = 1 + loss.count_positives(targets)
    actual = [x / normalizer for x in values_and_gradients(loss, outputs, targets)]
    expected = values_and_gradients(lambda *a: plain.losses(*a, gamma), outputs, targets)
    for result, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, reference, rtol=1e-4, atol=1e-7)


def test_the_quality_loss_equals_the_textbook_formula(targets):
    outputs = {
        "class_logits": tf.random.normal([3, 50, 4], stddev=3),
        "box_codes": tf.random.normal([3, 50, 4], stddev=0.7),
    }
    actual = values_and_gradients(QualityLoss(), outputs, targets)
    expected = values_and_gradients(plain.quality_losses, outputs, targets)
    for result, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, reference, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("loss", [DetectionLoss(), QualityLoss()])
def test_extreme_logits_stay_finite(loss, targets):
    outputs = {"class_logits": 1e4 * tf.random.normal([3, 50, 4]), "box_codes": targets["boxes"]}
    assert all(np.isfinite(x).all() for x in values_and_gradients(loss, outputs, targets))

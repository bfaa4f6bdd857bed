import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.attacks import APGD, ATTACKS, FGSM, PGD, AutoAttack
from keras_advrobust.errors import UserError

SHORT = {
    "apgd": {"steps": 3},
    "apgd_t": {"steps": 3},
    "fab": {"steps": 3},
    "square": {"queries": 9},
    "autoattack": {"steps": 2, "queries": 5},
}


class CallCounter(keras.layers.Layer):
    """Counts the graphs that it is traced into and the images that pass."""

    def __init__(self):
        super().__init__()
        self.traces = 0
        self.passed = tf.Variable(0)

    def compute_output_shape(self, shape):
        return shape

    def call(self, images):
        self.traces += not tf.executing_eagerly()
        self.passed.assign_add(tf.shape(images)[0])
        return images


def with_counter(model):
    counter = CallCounter()
    return keras.Sequential([keras.Input(model.input_shape[1:]), counter, model]), counter


@pytest.mark.parametrize("name", ATTACKS)
def test_contract(linear, name):
    case = linear(3, 23)
    model, counter = with_counter(
        case.model(keras.layers.BatchNormalization(), keras.layers.Dropout(0.5))
    )
    weights, images, labels = model.get_weights(), case.images.copy(), case.labels
    labels[:3] = (labels[:3] + 1) % 3
    attack = ATTACKS[name](model, batch_size=8, **SHORT.get(name, {}))
    fractions = {}

    def progress(title, fraction):
        assert fractions.get(title, 0) <= fraction <= 1
        fractions[title] = fraction

    result = attack(images, labels, epsilon=6, progress=progress)
    traces = counter.traces

    assert 0 < result.accuracy < result.notes["accuracy_after"]["clean"] == 20 / 23
    assert abs(result.images - images).max() <= 6 / 255 + 1e-7
    assert result.notes["largest_perturbation"] == pytest.approx(6, abs=1e-4)
    assert 0 <= result.images.min() <= result.images.max() <= 1
    np.testing.assert_array_equal(result.images[:3], images[:3])
    np.testing.assert_allclose(result.logits, model(result.images), atol=1e-5)
    np.testing.assert_array_equal(result.robust, result.logits.argmax(1) == labels)
    assert json.loads(json.dumps(result.notes)) == result.notes
    assert set(fractions.values()) == {1}

    np.testing.assert_array_equal(attack(images, labels, epsilon=6).images, result.images)
    np.testing.assert_array_equal(attack(images, labels, epsilon=0).images, images)
    assert attack(images[4:5], labels[4:5], epsilon=9.5).images.shape == images[4:5].shape
    none_correct = attack(images[:3], labels[:3])
    np.testing.assert_array_equal(none_correct.images, images[:3])
    assert none_correct.accuracy == 0

    assert counter.traces == traces
    np.testing.assert_array_equal(images, case.images)
    np.testing.assert_equal(model.get_weights(), weights)


@pytest.mark.parametrize("name", ["rfgsm", "pgd", "apgd", "square"])
def test_random_values_do_not_depend_on_the_batch_size(linear, name):
    case = linear(3, 23)
    whole, in_parts = (
        ATTACKS[name](case.model(), batch_size=size, **SHORT.get(name, {}))(
            case.images, case.labels, epsilon=12
        )
        for size in (64, 5)
    )
    assert 0 < whole.accuracy < 1
    np.testing.assert_array_equal(in_parts.robust, whole.robust)
    np.testing.assert_allclose(in_parts.images, whole.images, atol=1e-6)


def test_only_samples_that_are_still_correct_cost_passes(linear):
    case = linear(2)
    model, counter = with_counter(case.model())
    result = AutoAttack(model, steps=10, queries=30)(case.images, case.labels, epsilon=6)
    still_correct, fooled = result.robust.sum(), (~result.robust).sum()
    # The clean pass, APGD twice, FAB and Square, with one pass after each to score its result.
    assert counter.passed <= still_correct * (1 + 12 + 12 + 21 + 31) + fooled * (1 + 2 + 1)


def test_restarts_add_to_the_first_run_and_seeds_differ(curved):
    model, images, labels = curved
    once, thrice, reseeded = (
        PGD(model, steps=1, **settings)(images, labels, epsilon=16)
        for settings in ({}, {"restarts": 3}, {"seed": 1})
    )
    first, best = (r.logits[:, 1:].max(1) - r.logits[:, 0] for r in (once, thrice))
    assert (best >= first).all()
    assert (best > first).any()
    assert not np.array_equal(once.images, reseeded.images)


def test_one_attack_takes_several_image_sizes():
    layers = [keras.Input((None, None, 3)), keras.layers.GlobalAveragePooling2D()]
    attack = FGSM(keras.Sequential([*layers, keras.layers.Dense(2)]))
    for size in (3, 7):
        images = np.full((2, size, size, 3), 0.5)
        assert attack(images, [0, 1]).notes["largest_perturbation"] == pytest.approx(8, abs=1e-4)


@pytest.mark.parametrize(
    ("corrupt", "hint"),
    [
        (lambda x, y: ((x * 255).astype(np.uint8), y), "/ 255"),
        (lambda x, y: (x * 255, y), "Divide 8-bit values by 255"),
        (lambda x, y: (2 * x - 1, y), "into the model"),
        (lambda x, y: (x * np.nan, y), "NaN"),
        (lambda x, y: (x[0], y), r"image\[None\]"),
        (lambda x, y: (x[:0], y[:0]), "at least one"),
        (lambda x, y: (x, y[1:]), "one per image"),
        (lambda x, y: (x, y + 1), "from 0 to 2"),
        (lambda x, y: (x, y.astype(str)), "from 0 to 2"),
        (lambda x, y: (x, np.full((len(y), 3), 1 / 3)), "argmax"),
    ],
)
def test_bad_input_gets_a_hint(linear, corrupt, hint):
    case = linear(3)
    with pytest.raises(UserError, match=hint):
        FGSM(case.model())(*corrupt(case.images, case.labels))


def test_bad_settings_and_models_are_named(linear):
    case = linear(3)
    model = case.model()
    for attack, setting, value in [(PGD, "steps", 0), (PGD, "step_size", -1), (APGD, "loss", "kl")]:
        with pytest.raises(UserError, match=setting):
            attack(model, **{setting: value})
    with pytest.raises(UserError, match="units of 1/255"):
        FGSM(model)(case.images, case.labels, epsilon=-1)
    with pytest.warns(UserWarning, match="epsilon=8"):
        FGSM(model)(case.images, case.labels, epsilon=8 / 255)
    two_outputs = keras.Model(model.inputs[0], [layer.output for layer in model.layers])
    with pytest.raises(UserError, match="only the class scores"):
        FGSM(two_outputs)(case.images, case.labels)
    with pytest.raises(UserError, match="gives NaN"):
        FGSM(case.model(scale=np.nan))(case.images, case.labels)

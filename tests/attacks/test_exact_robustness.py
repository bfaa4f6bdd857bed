"""On linear models the attacks must find exactly the images that can be made to fall."""

import keras
import numpy as np
import pytest

from keras_advrobust.attacks import APGD, FAB, FGSM, PGD, AutoAttack, Square, TargetedAPGD

EPSILON = 6


def assert_exact(attack, case, labels=None):
    expected = case.exactly_robust(EPSILON)
    assert 0.1 < expected.mean() < 0.9
    result = attack(case.images, case.labels if labels is None else labels, epsilon=EPSILON)
    np.testing.assert_array_equal(result.robust, expected)
    return result


@pytest.mark.parametrize(
    ("class_count", "substituted"),
    [
        (2, ["apgd_t: 2 classes allow 1 of", "apgd_t: the logit margin", "fab: 2 classes allow 1"]),
        (3, ["apgd_t: 3 classes allow 2 of", "apgd_t: the logit margin", "fab: 3 classes allow 2"]),
        (10, []),
    ],
)
def test_autoattack(linear, class_count, substituted):
    case = linear(class_count, 200)
    attack = AutoAttack(case.model(), steps=10, queries=20, batch_size=128)
    notes = assert_exact(attack, case).notes
    assert list(notes["accuracy_after"]) == ["clean", "apgd", "apgd_t", "fab", "square"]
    assert notes["accuracy_after"]["square"] == case.exactly_robust(EPSILON).mean()
    for note, beginning in zip(notes["substitutions"], substituted, strict=True):
        assert note.startswith(beginning)


@pytest.mark.parametrize(
    ("attack", "settings", "class_count"),
    [
        (APGD, {"steps": 5, "loss": "dlr"}, 2),
        (TargetedAPGD, {"steps": 5}, 3),
        (FAB, {"steps": 5}, 10),
        (Square, {"queries": 800}, 2),
    ],
)
def test_each_stage_alone(linear, attack, settings, class_count):
    case = linear(class_count)
    assert_exact(attack(case.model(), **settings), case)


@pytest.mark.parametrize(
    ("kind", "head", "options"),
    [
        ("logits", [], {}),
        ("logits", [], {"lone_logit": True}),
        ("logits", [keras.layers.Rescaling(2)], {"lone_logit": True}),
        ("softmax", [], {"activation": "softmax"}),
        ("softmax", [keras.layers.Softmax()], {}),
        ("sigmoid", [keras.layers.Reshape(())], {"activation": "sigmoid", "lone_logit": True}),
    ],
)
def test_a_saturated_output_does_not_weaken_the_attack(linear, kind, head, options):
    case = linear(2)
    result = assert_exact(FGSM(case.model(*head, scale=1000, **options)), case)
    assert result.notes["model_output"] == kind


@pytest.mark.parametrize(
    "options", [{"activation": "softmax"}, {"activation": "sigmoid", "lone_logit": True}]
)
def test_probabilities_whose_logits_are_out_of_reach(linear, options):
    case = linear(2)
    model = case.model(keras.layers.Lambda(lambda p: keras.ops.clip(p, 0, 1)), **options)
    assert assert_exact(FGSM(model), case).notes["model_output"] == "probabilities"


def test_a_subclassed_model_that_was_never_built(linear):
    case = linear(2)

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            kernel, bias = map(keras.initializers.Constant, (case.kernel, case.bias))
            self.dense = keras.layers.Dense(2, kernel_initializer=kernel, bias_initializer=bias)

        def call(self, images):
            return {"scores": keras.ops.softmax(self.dense(keras.ops.reshape(images, (-1, 60))))}

    assert_exact(PGD(Subclassed()), case)


def test_every_form_of_labels(linear):
    case = linear(2)
    attack, labels = FGSM(case.model()), case.labels
    for form in (labels.tolist(), np.eye(2)[labels], labels[:, None] * 1.0, labels == 1):
        assert_exact(attack, case, form)

"""On linear models the attacks must find exactly the images that can be misclassified."""

import keras
import numpy as np
import pytest

from keras_advrobust.attacks import APGD, FAB, FGSM, PGD, AutoAttack, Square, TargetedAPGD
from tests.test_manual import ROOT, blocks_of

EPSILON = 6


def assert_exact(attack, case, labels=None):
    expected = case.exactly_robust(EPSILON)
    assert 0.1 < expected.mean() < 0.9
    result = attack(case.images, case.labels if labels is None else labels, epsilon=EPSILON)
    np.testing.assert_array_equal(result.robust, expected)
    return result


@pytest.mark.parametrize(
    ("num_classes", "substituted"),
    [
        (2, ["apgd_t: 2 classes allow 1 of", "apgd_t: the logit margin", "fab: 2 classes allow 1"]),
        (3, ["apgd_t: 3 classes allow 2 of", "apgd_t: the logit margin", "fab: 3 classes allow 2"]),
        (10, []),
    ],
)
def test_autoattack(linear, num_classes, substituted):
    case = linear(num_classes, 200)
    attack = AutoAttack(case.model(), steps=10, queries=20, batch_size=128)
    notes = assert_exact(attack, case).notes
    assert list(notes["accuracy_after"]) == ["clean", "apgd", "apgd_t", "fab", "square"]
    assert notes["accuracy_after"]["square"] == case.exactly_robust(EPSILON).mean()
    for note, beginning in zip(notes["substitutions"], substituted, strict=True):
        assert note.startswith(beginning)


@pytest.mark.parametrize(
    ("attack", "settings", "num_classes"),
    [
        (APGD, {"steps": 5, "loss": "dlr"}, 2),
        (TargetedAPGD, {"steps": 5}, 3),
        (FAB, {"steps": 5}, 10),
        (Square, {"queries": 800}, 2),
    ],
)
def test_each_stage_alone(linear, attack, settings, num_classes):
    case = linear(num_classes)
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
def test_probabilities_whose_logits_cannot_be_recovered(linear, options):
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


def test_a_new_attack_needs_only_a_name_and_perturb(linear):
    example = {"__name__": "__main__"}
    exec(blocks_of(ROOT / "docs/extending.md")[0], example)
    case = linear(2)
    notes = assert_exact(example["BIM"](case.model(), steps=4), case).notes
    assert notes["settings"] == {"batch_size": 64, "seed": 0, "steps": 4}

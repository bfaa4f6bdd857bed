import json

import numpy as np
import pytest
from scipy import stats

from keras_advrobust.classification.metrics import classification_metrics
from keras_advrobust.errors import UserError


def score(labels, predictions, names="ab", **groups):
    return classification_metrics(labels, np.eye(len(names))[predictions], names, **groups)


def wilson(hits, count):
    return pytest.approx(list(stats.binomtest(hits, count).proportion_ci(method="wilson")))


def test_scores_worked_out_on_paper():
    positive = np.array([0.1, 0.2, 0.7, 0.4, 0.9])
    metrics = classification_metrics([0, 0, 0, 1, 1], np.stack([1 - positive, positive], 1), "ab")
    assert metrics["confusion_matrix"] == [[2, 1], [1, 1]]
    assert metrics["accuracy"] == metrics["majority_class_rate"] == 0.6
    assert metrics["balanced_accuracy"] == pytest.approx(7 / 12)
    assert metrics["AUC"] == pytest.approx(5 / 6)
    assert metrics["per_class"]["b"] == pytest.approx(
        {"sensitivity": 1 / 2, "specificity": 2 / 3, "F1": 1 / 2, "count": 2}
    )


def test_a_constant_prediction_scores_the_majority_rate_and_chance():
    metrics = score([0] * 7 + [1, 1, 2], [0] * 10, "abc")
    assert metrics["accuracy"] == metrics["majority_class_rate"] == 0.7
    assert (metrics["balanced_accuracy"], metrics["AUC"]) == pytest.approx((1 / 3, 0.5))
    assert metrics["per_class"]["c"]["F1"] == 0


def test_what_is_undefined_is_none():
    metrics = score([0, 0], [0, 0], studies="ss")
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    assert metrics["AUC"] is metrics["accuracy_interval"] is None
    assert metrics["per_class"]["a"]["specificity"] is None
    assert metrics["per_class"]["b"]["sensitivity"] is metrics["per_class"]["b"]["F1"] is None


def test_a_study_is_scored_by_its_mean_probability_for_each_of_its_labels():
    positive = np.array([0.4, 0.4, 1.0, 0.2, 0.3])
    probabilities = np.stack([1 - positive, positive], 1)
    metrics = classification_metrics([1, 1, 1, 0, 1], probabilities, "ab", studies="xxxyy")
    assert metrics["per_study"]["confusion_matrix"] == [[1, 0], [1, 1]]


@pytest.mark.parametrize("hits", [0, 31, 40])
def test_independent_slices_get_wilsons_interval(hits):
    assert score([0] * 40, [0] * hits + [1] * (40 - hits))["accuracy_interval"] == wilson(hits, 40)


def test_copies_of_a_slice_do_not_narrow_the_interval():
    patients = np.repeat(np.arange(40), 10)
    assert score([0] * 400, [0] * 400, patients=patients)["accuracy_interval"] == wilson(40, 40)


def test_intervals_cover_the_truth_when_patients_differ():
    generator = np.random.default_rng(0)
    patients = np.repeat(np.arange(30), 12)
    labels = (patients < 10).astype(int)
    covered = []
    for _ in range(150):
        correct = generator.random(360) < generator.beta(0.8, 0.2, 30)[patients]
        metrics = score(labels, np.where(correct, labels, 1 - labels), patients=patients)
        intervals = metrics["accuracy_interval"], metrics["balanced_accuracy_interval"]
        covered.append([low <= 0.8 <= high for low, high in intervals])
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.04)


def test_a_diverged_model_is_not_scored():
    with pytest.raises(UserError, match="NaN"):
        classification_metrics([0], [[np.nan, 0]], "ab")

"""Classification metrics, with intervals that allow for correlation between a patient's slices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats
from sklearn.metrics import roc_auc_score

from keras_advrobust.errors import UserError

SCORES = ("accuracy", "balanced_accuracy")
_UPPER_QUANTILE = 0.975  # of a two-sided 95% interval


def classification_metrics(
    labels: np.ndarray,
    probabilities: np.ndarray,
    class_names: Sequence[str],
    studies: Sequence[str] | None = None,
    patients: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Metrics per slice, and the same under `per_study`: fractions of 1, or None if undefined.

    Args:
        labels: int [slices], indices into `class_names`.
        probabilities: float [slices, classes].
        studies: Each slice's study, whose prediction is the mean of its slices' probabilities. If
            they differ in label, each label is scored separately. By default a slice is a study.
        patients: The units that the intervals take as independent. By default, the studies.
    """
    labels, probabilities = np.asarray(labels), np.asarray(probabilities, np.float64)
    if not labels.size or probabilities.shape != (len(labels), len(class_names)):
        raise ValueError(
            f"Expected probabilities of shape ({len(labels)}, {len(class_names)}) for at least "
            f"one slice, but got {probabilities.shape}."
        )
    if not np.isfinite(probabilities).all():
        raise UserError("The model predicts NaN or infinity. Train it with a lower learning rate.")
    study_ids = np.arange(len(labels)) if studies is None else _to_indices(studies)
    patient_ids = study_ids if patients is None else _to_indices(patients)
    _, first_rows, cases = np.unique(
        study_ids * len(class_names) + labels, return_index=True, return_inverse=True
    )
    sums = np.stack([np.bincount(cases, column) for column in probabilities.T], axis=1)
    means = sums / np.bincount(cases)[:, None]
    per_study = _metrics(labels[first_rows], means, class_names, patient_ids[first_rows])
    return {
        **_metrics(labels, probabilities, class_names, patient_ids),
        "per_study": {"studies": int(study_ids.max()) + 1} | per_study,
    }


def weighted_scores(
    labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Each of `SCORES` [R], if slice i counts `weights[r, i]` times."""
    in_class = (labels[:, None] == np.unique(labels)).astype(float)
    counts, right = weights @ in_class, weights @ (in_class * (predictions == labels)[:, None])
    balanced = np.nanmean(right / np.where(counts, counts, np.nan), 1)
    return dict(zip(SCORES, (right.sum(1) / counts.sum(1), balanced), strict=True))


def _metrics(
    labels: np.ndarray, probabilities: np.ndarray, class_names: Sequence[str], patients: np.ndarray
) -> dict[str, Any]:
    predictions = probabilities.argmax(axis=1)
    confusion = np.zeros((len(class_names),) * 2, int)
    np.add.at(confusion, (labels, predictions), 1)
    counts = confusion.sum(axis=1)
    correct = predictions == labels
    accuracy, accuracy_interval = _mean_rate(correct, np.zeros_like(labels), patients)
    balanced, balanced_interval = _mean_rate(correct, labels, patients)
    areas = [
        roc_auc_score(labels == label, probabilities[:, label])
        for label, count in enumerate(counts)
        if 0 < count < len(labels)
    ]
    return {
        "count": len(labels),
        "accuracy": accuracy,
        "accuracy_interval": accuracy_interval,
        "balanced_accuracy": balanced,
        "balanced_accuracy_interval": balanced_interval,
        "AUC": _ratio(sum(areas), len(areas)),
        "majority_class_rate": _ratio(counts.max(), len(labels)),
        "per_class": {
            name: _class_metrics(confusion, label) for label, name in enumerate(class_names)
        },
        "confusion_matrix": confusion.tolist(),  # a row for each true class
    }


def _class_metrics(confusion: np.ndarray, label: int) -> dict[str, Any]:
    hits = confusion[label, label]
    count, predicted = confusion[label].sum(), confusion[:, label].sum()
    others = confusion.sum() - count
    return {
        "sensitivity": _ratio(hits, count),
        "specificity": _ratio(others - (predicted - hits), others),
        "F1": _ratio(2 * hits, count + predicted),
        "count": int(count),
    }


def _mean_rate(
    correct: np.ndarray, strata: np.ndarray, patients: np.ndarray
) -> tuple[float, list[float] | None]:
    """The mean over the strata of the fraction that is correct, and its 95% interval.

    The interval is Wilson's, for the number of independent slices that would have the variance
    seen between patients. Unlike a bootstrap it keeps a width when all are correct.
    """
    strata, patients = _to_indices(strata), _to_indices(patients)
    sizes = np.bincount(strata)
    rates = np.bincount(strata, correct) / sizes
    rate = float(rates.mean())
    slice_count, patient_count = len(correct), patients.max() + 1
    if patient_count < 2:
        return rate, None
    weights = 1 / (len(sizes) * sizes[strata])
    variance = np.sum(np.bincount(patients, weights * (correct - rates[strata])) ** 2)
    if np.isin(rates, (0, 1)).all():  # no variance to go by: count a patient's slices as one
        effective = 1 / np.sum(np.bincount(patients, weights) ** 2)
    else:
        effective = 1 / max(variance / (rate * (1 - rate)), np.sum(weights**2))
        effective *= _small_sample_factor(patient_count) / _small_sample_factor(slice_count)
    return rate, _wilson_interval(rate, effective)


def _small_sample_factor(count: int) -> float:
    """Shrinks with `count`, because a variance from few units is biased low and uncertain."""
    return (count - 1) / count / stats.t.ppf(_UPPER_QUANTILE, count - 1) ** 2


def _wilson_interval(rate: float, count: float) -> list[float]:
    """SciPy's version takes whole counts only."""
    z2_over_n = stats.norm.ppf(_UPPER_QUANTILE) ** 2 / count
    centre = (rate + z2_over_n / 2) / (1 + z2_over_n)
    radius = np.sqrt(z2_over_n * rate * (1 - rate) + z2_over_n**2 / 4) / (1 + z2_over_n)
    return [float(np.clip(centre - radius, 0, rate)), float(np.clip(centre + radius, rate, 1))]


def _to_indices(names: Sequence[str] | np.ndarray) -> np.ndarray:
    return np.unique(list(names), return_inverse=True)[1]


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None

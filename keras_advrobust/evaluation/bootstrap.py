"""A paired bootstrap over images or patients.

The resamples depend only on the test set, so they are paired across conditions and models. A score
is a float array: its value, and then its value in each resample. Means, ratios and differences of
scores are such arrays too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_advrobust.interfaces import EvalResult, Metrics

RESAMPLES = 1000
_RESAMPLES_AT_ONCE = 50

Sampled = dict[str, Any]
"""Metrics in the layout of metrics.json, in which each score is such an array."""


def resample(result: EvalResult, groups: Sequence[str]) -> dict[str, np.ndarray]:
    """Each score [RESAMPLES] when the groups are drawn with replacement. NaN is undefined."""
    names, group_of = np.unique(list(groups), return_inverse=True)
    random, blocks = np.random.default_rng(0), []
    for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
        chosen = random.integers(len(names), size=(_RESAMPLES_AT_ONCE, len(names)))
        counts = np.array([np.bincount(row, minlength=len(names)) for row in chosen], np.float32)
        blocks.append(result.weighted_scores(counts[:, group_of]))
    scores = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    # With one group all resamples are equal, so its interval is undefined and not zero.
    return scores if len(names) > 1 else {name: row * np.nan for name, row in scores.items()}


def values(metrics: Sampled) -> Metrics:
    """The metrics without their resamples."""
    return {
        key: values(node) if isinstance(node, dict) else _value(node)
        for key, node in metrics.items()
    }


def intervals(metrics: Sampled) -> Metrics:
    """The scores' 95% intervals. One that the task computed itself takes precedence."""

    def interval(key: str, node: Sampled) -> list[float] | None:
        return node.get(f"{key}_interval", _interval(node[key]))

    return _map_scores(interval, metrics)


def differences(metrics: Sampled, baseline: Sampled) -> Metrics:
    """The `value` and 95% `interval` of each score minus the baseline's."""

    def difference(key: str, node: Sampled, base: Sampled) -> Metrics:
        gain = node[key] - base[key]
        return {"value": _value(gain), "interval": _interval(gain)}

    return _map_scores(difference, metrics, baseline)


def _map_scores(function: Callable[..., Any], metrics: Sampled, *others: Sampled) -> Metrics:
    """Applies `function` to each score's key and parents, and drops the branches with no score."""
    result = {}
    for key, node in metrics.items():
        if isinstance(node, np.ndarray):
            result[key] = function(key, metrics, *others)
        elif isinstance(node, dict):
            branch = _map_scores(function, node, *(other.get(key, {}) for other in others))
            result |= {key: branch} if branch else {}
    return result


def _value(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray):
        return leaf
    return float(leaf[0]) if np.isfinite(leaf[0]) else None


def _interval(score: np.ndarray) -> list[float] | None:
    defined = score[1:][np.isfinite(score[1:])]
    return np.percentile(defined, [2.5, 97.5]).tolist() if defined.size else None

"""A paired bootstrap over images or patients.

The resamples depend on the test set alone, so those of any two cells or models pair up. A score is
kept as a float array: its value, then its value in each resample. Means, ratios and differences of
such arrays are again such arrays, and a `Tree` is a metrics.json with them for leaves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_advrobust.interfaces import EvalResult, Metrics

RESAMPLES = 1000
_BLOCK = 50  # resamples in memory at once

Tree = dict[str, Any]


def resample(outcome: EvalResult, groups: Sequence[str]) -> dict[str, np.ndarray]:
    """Each score [RESAMPLES] when the groups are drawn with replacement. NaN is undefined."""
    names, group_of = np.unique(list(groups), return_inverse=True)
    random, blocks = np.random.default_rng(0), []
    for _ in range(RESAMPLES // _BLOCK):
        draws = random.integers(len(names), size=(_BLOCK, len(names)))
        counts = np.array([np.bincount(row, minlength=len(names)) for row in draws], np.float32)
        blocks.append(outcome.reweigh(counts[:, group_of]))
    scores = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    # One group has no spread to show, which must not pass for certainty.
    return scores if len(names) > 1 else {name: row * np.nan for name, row in scores.items()}


def values(tree: Tree) -> Metrics:
    return {
        key: values(node) if isinstance(node, dict) else _value(node) for key, node in tree.items()
    }


def intervals(tree: Tree) -> Metrics:
    """The scores' 95% intervals. Where a task gives one of its own, that one stands."""

    def interval(key: str, node: Tree) -> list[float] | None:
        return node.get(f"{key}_interval", _interval(node[key]))

    return _at_scores(interval, tree)


def differences(tree: Tree, baseline: Tree) -> Metrics:
    """The `value` and 95% `interval` of each score less the baseline's."""

    def difference(key: str, node: Tree, base: Tree) -> Metrics:
        gain = node[key] - base[key]
        return {"value": _value(gain), "interval": _interval(gain)}

    return _at_scores(difference, tree, baseline)


def _at_scores(function: Callable[..., Any], tree: Tree, *others: Tree) -> Metrics:
    """Applies `function` to each score's key and parents, and drops the branches with no score."""
    result = {}
    for key, node in tree.items():
        if isinstance(node, np.ndarray):
            result[key] = function(key, tree, *others)
        elif isinstance(node, dict):
            branch = _at_scores(function, node, *(other.get(key, {}) for other in others))
            result |= {key: branch} if branch else {}
    return result


def _value(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray):
        return leaf
    return float(leaf[0]) if np.isfinite(leaf[0]) else None


def _interval(score: np.ndarray) -> list[float] | None:
    defined = score[1:][np.isfinite(score[1:])]
    return np.percentile(defined, [2.5, 97.5]).tolist() if defined.size else None

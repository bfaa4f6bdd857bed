"""Arranges one model's results in the layout of metrics.json."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from keras_advrobust import corruptions
from keras_advrobust.evaluation.bootstrap import Sampled
from keras_advrobust.evaluation.jobs import EvalJob
from keras_advrobust.evaluation.plan import EvalPlan
from keras_advrobust.interfaces import Condition

_FULL_SWEEP = len(corruptions.NAMES) * len(corruptions.SEVERITIES)


def summarize(plan: EvalPlan, main: EvalJob, shifted: Mapping[str, EvalJob]) -> Sampled:
    metrics = _test_set(plan, main)
    for condition in plan.curve:
        curve = metrics.setdefault("budgets", {}).setdefault(condition.attack, {})
        curve[f"{condition.epsilon:g}"] = _scores(plan, main.results[condition])
    if plan.corrupted:
        metrics["corruptions"] = _corruptions(plan, main.results)
    if shifted:
        metrics["shifted"] = {name: _test_set(plan, job) for name, job in shifted.items()}
    return metrics


def _test_set(plan: EvalPlan, job: EvalJob) -> Sampled:
    attacks = {c.attack: _with_attack_label(c, job.results[c]) for c in plan.attacked}
    return {
        "images": len(job.evaluator.keys),
        "available_images": job.available_images,
        "independent_units": len(set(job.evaluator.groups)),
        "problems": job.problems,
        "clean": job.results[Condition()],
    } | ({"attacks": attacks} if attacks else {})


def _with_attack_label(condition: Condition, result: Sampled) -> Sampled:
    return result | {"notes": {"label": condition.attack_label} | result.get("notes", {})}


def _corruptions(plan: EvalPlan, results: Mapping[Condition, Sampled]) -> Sampled:
    """mPC, rPC, CCE and ACE are means over all 75 conditions, so a partial sweep has none."""
    clean = results[Condition()][plan.eval_spec.scores[0]]
    grid = _grid(plan, plan.corrupted, results)
    if attack := plan.attack_on_corrupted():
        attacked = _grid(plan, plan.corrupted_and_attacked, results)
        grid["attacked"] = _with_attack_label(attack, attacked)
    summary = {"partial": plan.benchmark_count() < _FULL_SWEEP, "P": clean}
    if not summary["partial"]:
        mean = _benchmark_mean(grid)
        with np.errstate(divide="ignore", invalid="ignore"):
            summary |= {"mPC": mean, "rPC": mean / clean}
        if plan.eval_spec.reports_errors:
            summary["CCE"] = 1 - mean
            summary |= {"ACE": 1 - _benchmark_mean(grid["attacked"])} if "attacked" in grid else {}
    return summary | grid


def _benchmark_mean(grid: Sampled) -> np.ndarray:
    return np.mean([grid["by_corruption"][name] for name in corruptions.NAMES], 0)


def _grid(
    plan: EvalPlan, conditions: Sequence[Condition], results: Mapping[Condition, Sampled]
) -> Sampled:
    """The scores by corruption and severity, and the means of the main score."""
    grid: Sampled = collections.defaultdict(dict)
    for condition in conditions:
        grid[str(condition.corruption)][str(condition.severity)] = _scores(plan, results[condition])
    main = plan.eval_spec.scores[0]
    table = np.array([[scores[main] for scores in row.values()] for row in grid.values()])
    return {
        "mean": table.mean((0, 1)),
        "by_corruption": dict(zip(grid, table.mean(1), strict=True)),
        "by_severity": dict(zip(next(iter(grid.values())), table.mean(0), strict=True)),
        "cells": dict(grid),
    }


def _scores(plan: EvalPlan, result: Sampled) -> Sampled:
    scores = plan.eval_spec.scores
    return {key: result[key] for key in result if key.removesuffix("_interval") in scores}

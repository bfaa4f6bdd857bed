"""Arranges one model's cells as metrics.json has them."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from keras_advrobust import corruptions
from keras_advrobust.evaluation.bootstrap import Tree
from keras_advrobust.evaluation.jobs import EvalJob
from keras_advrobust.evaluation.plan import EvalPlan
from keras_advrobust.interfaces import Condition

_FULL_SWEEP = len(corruptions.NAMES) * len(corruptions.SEVERITIES)


def summarize(plan: EvalPlan, main: EvalJob, shifted: Mapping[str, EvalJob]) -> Tree:
    tree = _test_set(plan, main)
    for cell in plan.curve:
        curve = tree.setdefault("budgets", {}).setdefault(cell.attack, {})
        curve[f"{cell.epsilon:g}"] = _scores(plan, main.results[cell])
    if plan.corrupted:
        tree["corruptions"] = _corruptions(plan, main.results)
    if shifted:
        tree["shifted"] = {name: _test_set(plan, job) for name, job in shifted.items()}
    return tree


def _test_set(plan: EvalPlan, job: EvalJob) -> Tree:
    attacks = {cell.attack: _labelled(cell, job.results[cell]) for cell in plan.attacked}
    return {
        "images": len(job.evaluator.keys),
        "available_images": job.available_images,
        "independent_units": len(set(job.evaluator.groups)),
        "problems": job.problems,
        "clean": job.results[Condition()],
    } | ({"attacks": attacks} if attacks else {})


def _labelled(cell: Condition, result: Tree) -> Tree:
    return result | {"notes": {"label": cell.attack_label} | result.get("notes", {})}


def _corruptions(plan: EvalPlan, results: Mapping[Condition, Tree]) -> Tree:
    """The published means are over all 75 cells, so a partial sweep has none of their names."""
    clean = results[Condition()][plan.eval_spec.scores[0]]
    grid = _grid(plan, plan.corrupted, results)
    if attack := plan.attack_on_corrupted():
        grid["attacked"] = _labelled(attack, _grid(plan, plan.corrupted_and_attacked, results))
    summary = {"partial": plan.standard_count() < _FULL_SWEEP, "P": clean}
    if not summary["partial"]:
        mean = _standard_mean(grid)
        with np.errstate(divide="ignore", invalid="ignore"):
            summary |= {"mPC": mean, "rPC": mean / clean}
        if plan.eval_spec.reports_errors:
            summary["CCE"] = 1 - mean
            summary |= {"ACE": 1 - _standard_mean(grid["attacked"])} if "attacked" in grid else {}
    return summary | grid


def _standard_mean(grid: Tree) -> np.ndarray:
    return np.mean([grid["by_corruption"][name] for name in corruptions.NAMES], 0)


def _grid(plan: EvalPlan, cells: Sequence[Condition], results: Mapping[Condition, Tree]) -> Tree:
    """Every cell's scores, and means of the main one."""
    grid: Tree = collections.defaultdict(dict)
    for cell in cells:
        grid[str(cell.corruption)][str(cell.severity)] = _scores(plan, results[cell])
    main = plan.eval_spec.scores[0]
    table = np.array([[scores[main] for scores in row.values()] for row in grid.values()])
    return {
        "mean": table.mean((0, 1)),
        "by_corruption": dict(zip(grid, table.mean(1), strict=True)),
        "by_severity": dict(zip(next(iter(grid.values())), table.mean(0), strict=True)),
        "cells": dict(grid),
    }


def _scores(plan: EvalPlan, result: Tree) -> Tree:
    scores = plan.eval_spec.scores
    return {key: result[key] for key in result if key.removesuffix("_interval") in scores}

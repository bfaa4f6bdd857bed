"""The report's charts, as SVG by title. Titles and legends are HTML, which escapes users' names."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import matplotlib.figure
import matplotlib.ticker
import numpy as np

from keras_advrobust.evaluation import Evaluation
from keras_advrobust.reporting.tables import (
    MAX_SIDE_BY_SIDE,
    KeyPath,
    condition_paths,
    first_model,
    look_up,
    main_score,
    sweep_paths,
)

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222")
_LINES = ("solid", "dashed", "dotted")
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a929c",
    "axes.grid": True,
    "grid.color": "#e6e9ed",
    "svg.hashsalt": "report",
}


def line_style(model_index: int) -> tuple[str, str]:
    """A colour, and a style that CSS and Matplotlib both know."""
    cycle, color = divmod(model_index, len(_COLORS))
    return _COLORS[color], _LINES[cycle % len(_LINES)]


def against_severity(evaluation: Evaluation) -> dict[str, bytes]:
    """At severity 0 the images are not corrupted."""
    plan, main = evaluation.plan, evaluation.plan.eval_spec.scores[0]
    starts = ("clean", main), ("attacks", str(plan.eval_spec.cheap_attack), main)
    charts = {}
    for (title, path), start in zip(sweep_paths(evaluation).items(), starts, strict=False):
        levels = look_up(first_model(evaluation), (*path, "by_severity"))
        points = {0.0: start} | {float(level): (*path, "by_severity", level) for level in levels}
        charts[title] = _plot_scores(evaluation, points, "severity (mean over corruptions)")
    return charts


def against_epsilon(evaluation: Evaluation) -> dict[str, bytes]:
    main, charts = evaluation.plan.eval_spec.scores[0], {}
    labels = {each.attack: each.attack_label for each in evaluation.plan.attacked}
    for attack, curve in first_model(evaluation).get("budgets", {}).items():
        if len(curve) > 1 or len(evaluation.plan.curve) == len(evaluation.plan.attacked):
            points: dict[float, KeyPath] = {0.0: ("clean", main)}
            points |= {float(key): ("budgets", attack, key, main) for key in curve}
            svg = _plot_scores(evaluation, points, "epsilon, in units of 1/255")
            charts[f"{main_score(evaluation)} under {labels[attack]}"] = svg
    return charts


def precision_recall(evaluation: Evaluation) -> dict[str, bytes]:
    """Every curve of the clean images, and the first of each other condition."""
    charts = {}
    for label, path in condition_paths(evaluation).items():
        path = (*path, "precision_recall")
        titles = list(look_up(first_model(evaluation), path) or ())
        for title in titles if path[0] == "clean" else titles[:1]:
            curves = [look_up(each, (*path, title)) for each in evaluation.models.values()]
            svg = _draw(np.linspace(0, 100, len(curves[0])), curves, "recall, %", "precision, %")
            charts[f"{label}: {title}"] = svg
    return charts


def _plot_scores(evaluation: Evaluation, points: dict[float, KeyPath], x_label: str) -> bytes:
    models, paths = evaluation.models.values(), points.values()
    lines = [[look_up(each, path) for path in paths] for each in models]
    bands = [[look_up(each["intervals"], path) or [None] * 2 for path in paths] for each in models]
    y_label = f"{evaluation.plan.eval_spec.scores[0]}, %"
    return _draw(np.array(list(points)), lines, x_label, y_label, bands)


def _draw(
    x: np.ndarray, lines: Sequence[list], x_label: str, y_label: str, bands: Sequence[list] = ()
) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure = matplotlib.figure.Figure((3.6, 2.6), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, axisbelow=True)
        for index, line in enumerate(lines):
            color, style = line_style(index)
            y = 100 * np.array(line, float)
            axes.plot(x, y, color=color, ls=style, marker="o" if bands else "", ms=4, clip_on=False)
            if 0 < len(bands) <= MAX_SIDE_BY_SIDE:
                low, high = 100 * np.array(bands[index], float).T
                axes.fill_between(x, low, high, color=color, alpha=0.12, linewidth=0)
        axes.set(xlim=(0, x.max() or 1), ylim=(0, min(100, axes.get_ylim()[1]) if bands else 100))
        axes.xaxis.set_major_locator(
            matplotlib.ticker.MaxNLocator(6, steps=[1, 2, 5], integer=True)
        )
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()

"""The parts of a table, and the reading of metrics.json's figures into them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from keras_advrobust.evaluation import Evaluation

KeyPath = tuple[str, ...]

MOST_ABREAST = 2
"""More models than this do not fit side by side, in a table or as a chart's bands."""


@dataclasses.dataclass(frozen=True)
class Entry:
    text: str
    interval: str = ""
    verdict: str = ""  # "best" of the models, or "better" or "worse" than the baseline beyond doubt
    heat: float | None = None  # 0 to 1 for a score, -1 to 1 for a difference


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    entries: Sequence[Entry]
    is_total: bool = False


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]  # the labels' column first
    rows: Sequence[Row]
    palette: str = "scores"  # of the entries' heat, or "differences"


def look_up(tree: Any, path: KeyPath) -> Any:
    """None if the path leads nowhere."""
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def format_value(value: object, sign: str = "") -> str:
    """Fractions appear as percentages, and a pair of them as an interval."""
    if isinstance(value, list):
        return " to ".join(format_value(end, sign) for end in value)
    if isinstance(value, float):
        return f"{100 * value:{sign}z.1f}"
    return "-" if value is None else str(value)


def difference_entry(difference: dict[str, Any], lower_is_better: bool = False) -> Entry:
    value, interval = difference["value"], difference["interval"]
    is_clear = interval is not None and (interval[0] > 0 or interval[1] < 0)
    verdict = is_clear and ("better" if (interval[0] > 0) != lower_is_better else "worse")
    return Entry(format_value(value, "+"), format_value(interval or "", "+"), verdict or "")


def side_by_side(
    evaluation: Evaluation,
    title: str,
    figures: Sequence[tuple[str, KeyPath]],
) -> Table:
    """Each labelled figure of every model, and its difference from the first model's."""
    names = list(evaluation.models)
    entries = {label: _entries(evaluation, path) for label, path in figures}
    if len(names) <= MOST_ABREAST:
        header = ["%", *names, *["difference"] * len(evaluation.differences)]
        return Table(title, header, [Row(*item) for item in entries.items()])
    labels = names + [f"{name} minus {names[0]}" for name in evaluation.differences]
    rows = zip(labels, zip(*entries.values(), strict=True), strict=True)
    return Table(title, ["%", *entries], [Row(*row) for row in rows])


def _entries(evaluation: Evaluation, path: KeyPath) -> list[Entry]:
    """The models' values, then their differences."""
    lower_is_better = path[-1] in ("CCE", "ACE")
    values = {name: look_up(metrics, path) for name, metrics in evaluation.models.items()}
    defined = {value for value in values.values() if value is not None}
    best = (min if lower_is_better else max)(defined) if len(defined) > 1 else -1
    entries = []
    for name, value in values.items():
        interval = format_value(look_up(evaluation.models[name]["intervals"], path) or "")
        entries.append(Entry(format_value(value), interval, "best" if value == best else ""))
    differences = (look_up(tree, path) for tree in evaluation.differences.values())
    return entries + [difference_entry(each, lower_is_better) for each in differences]

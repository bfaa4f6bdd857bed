"""Tables on standard output."""

from collections.abc import Iterable, Sequence
from typing import Any

import rich.box
import rich.console
import rich.table


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Fractions appear as percentages."""
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(_format, row))
    rich.console.Console(markup=False, emoji=False, highlight=False).print(table)


def print_metrics(metrics: dict[str, Any]) -> None:
    figures = dict(metrics["clean"])
    per_class = figures.pop("per_class")
    print_table([f"{metrics['images']} images", "%"], figures.items())
    header = ["Class", *next(iter(per_class.values()))]
    print_table(header, ([name, *row.values()] for name, row in per_class.items()))


def _format(value: object) -> str:
    if isinstance(value, float):
        return f"{100 * value:.1f}"
    return "-" if value is None else str(value)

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
    """A column for the clean figures and for each attack's, then the same by class."""
    columns = {"clean": metrics["clean"], **metrics.get("attacks", {})}
    _print_figures(f"{metrics['images']} images, %", columns)
    studies = {
        name: column["per_study"] for name, column in columns.items() if "per_study" in column
    }
    if studies and studies["clean"]["count"] < metrics["images"]:
        _print_figures(f"{studies['clean']['count']} studies, %", studies)
    for title, column in columns.items():
        per_class = column["per_class"]
        header = [f"By class, {title}", *next(iter(per_class.values()))]
        print_table(header, ([name, *row.values()] for name, row in per_class.items()))


def _print_figures(title: str, columns: dict[str, dict[str, Any]]) -> None:
    rows = (
        ["  95% interval" if name.endswith("_interval") else name]
        + [figures[name] for figures in columns.values()]
        for name, value in columns["clean"].items()
        if isinstance(value, float | None) or name.endswith("_interval")
    )
    print_table([title, *columns], rows)


def _format(value: object) -> str:
    if isinstance(value, list):
        return " to ".join(map(_format, value))
    if isinstance(value, float):
        return f"{100 * value:.1f}"
    return "-" if value is None else str(value)

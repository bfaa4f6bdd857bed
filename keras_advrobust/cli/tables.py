"""Tables on standard output."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import rich.box
import rich.console
import rich.table

if TYPE_CHECKING:
    from keras_advrobust.evaluation import Evaluation


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*("-" if value is None else str(value) for value in row))
    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    if title:
        console.print(title, style="bold", soft_wrap=True)
    console.print(table)


def print_evaluation(evaluation: "Evaluation") -> None:
    """Prints the report's tables, with the headline last, where it stays in view."""
    from keras_advrobust.reporting import tables

    titled = [
        (t.title, t) for t in (*tables.all_metrics(evaluation), *tables.per_class(evaluation))
    ]
    for title, path in tables.sweep_paths(evaluation).items():
        titled += [(f"{title}: {t.title}", t) for t in tables.heat_maps(evaluation, path)]
    titled += [(t.title, t) for t in tables.by_epsilon(evaluation)]
    images = f"{tables.first_model(evaluation)['images']} images{tables.shifted_sizes(evaluation)}"
    titled.append((f"Headline: {images}, with 95% intervals", tables.headline(evaluation)))
    for title, table in titled:
        rows = (
            [row.label, *(f"{entry.text}\n{entry.interval}".strip() for entry in row.entries)]
            for row in table.rows
        )
        print_table(table.header, rows, title)
    for caveat in tables.caveats(evaluation):
        print(caveat)

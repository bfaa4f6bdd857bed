"""Messages and progress bars, on standard error."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import rich.console
import rich.progress

Item = TypeVar("Item")
Progress = Callable[[str, float], None]
"""Receives the name of what is running, and the fraction of the work that is done."""

# Without markup, a name such as "[red]" in the user's data stays text.
console = rich.console.Console(stderr=True, markup=False, highlight=False, emoji=False)
log = logging.getLogger("keras_advrobust")


def progress_bar(transient: bool = False) -> rich.progress.Progress:
    """A bar with the time left. Its tasks take a `status` field."""
    return rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        rich.progress.TextColumn("left  {task.fields[status]}", markup=False),
        console=console,
        transient=transient,
        disable=not console.is_terminal,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=600,
    )


def track(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yields `items` under a bar that vanishes at the end."""
    with progress_bar(transient=True) as bar:
        task = bar.add_task(description, total=total, status="")
        for item in items:
            yield item
            bar.advance(task)


@contextlib.contextmanager
def titled_progress() -> Iterator[Progress]:
    """Yields a callback that moves a bar. The bar restarts when the fraction done decreases."""
    with progress_bar(transient=True) as bar:
        task = bar.add_task("", total=100, status="")

        def report(title: str, fraction: float) -> None:
            if 100 * fraction < bar.tasks[0].completed:
                bar.reset(task, status="")
            bar.update(task, description=title, completed=int(100 * fraction))

        yield report

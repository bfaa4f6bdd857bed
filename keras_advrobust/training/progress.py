"""Shows how far training has come."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator

from keras_advrobust.terminal import console, log, progress_bar

_SECONDS_BETWEEN_LINES = 60


@contextlib.contextmanager
def training_progress(done: int, total: int) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with each step's loss. A log file gets a line a minute."""
    with progress_bar() as bar:
        task_id = bar.add_task("Training", total=total, completed=done, status="compiling")
        task, logged_at = bar.tasks[0], time.monotonic()

        def on_step(loss: float) -> None:
            nonlocal logged_at
            bar.update(task_id, advance=1, status=f"loss {loss:.3f}")
            is_due = time.monotonic() - logged_at > _SECONDS_BETWEEN_LINES
            if is_due and task.time_remaining and not console.is_terminal:
                left = datetime.timedelta(seconds=task.time_remaining)
                log.info(f"Step {task.completed:.0f} of {total}: loss {loss:.3f}, {left} left")
                logged_at = time.monotonic()

        yield on_step

"""Scores cells one after another, under a progress bar, and skips those that are done."""

import concurrent.futures
import dataclasses
from collections.abc import Sequence

import numpy as np

from keras_advrobust.evaluation import bootstrap
from keras_advrobust.evaluation.cache import CellCache
from keras_advrobust.exam import Cell, Exam, Metrics, Outcome
from keras_advrobust.terminal import console, log, progress_bar, titled_progress


@dataclasses.dataclass
class Sitting:
    """One model on one test set."""

    title: str
    exam: Exam
    available_images: int  # before `max_images`
    problems: list[str]  # what reading the set left out or assumed
    cells: Sequence[Cell]
    cache: CellCache
    results: dict[Cell, bootstrap.Tree] = dataclasses.field(default_factory=dict)


def sweep(sittings: Sequence[Sitting]) -> None:
    """Fills in each sitting's results."""
    missing = []
    for sitting in sittings:
        for cell in sitting.cells:
            if record := sitting.cache.read(cell):
                sitting.results[cell] = _with_resamples(record)
            else:
                missing.append((sitting, cell))
    total = sum(len(sitting.cells) for sitting in sittings)
    if len(missing) < total:
        log.info(f"{total - len(missing)} of the {total} cells were scored before, and are kept.")
    # A cell is resampled on another thread, so that an accelerator can go on to the next.
    with progress_bar(transient=True) as bar, concurrent.futures.ThreadPoolExecutor(1) as clerk:
        task = bar.add_task("Cells", total=total, completed=total - len(missing), status="")
        filing = clerk.submit(lambda: None)
        for done, (sitting, cell) in enumerate(missing, total - len(missing)):
            title = f"{sitting.title}: {cell}"

            def progress(remark: str, share: float, done: int = done, title: str = title) -> None:
                bar.update(task, completed=done + share, status=f"{title} {remark}")

            if not console.is_terminal:
                log.info(f"Cell {done + 1} of {total}, {title}")
            progress("", 0)
            outcome = sitting.exam.score(cell, progress)
            filing.result()
            filing = clerk.submit(_file, sitting, cell, outcome)
        filing.result()


def audit(sitting: Sitting, attacked: Sequence[Cell]) -> Metrics:
    """The task's checks on the attacks, once their cells are scored."""
    if not attacked:
        return {}
    findings = sitting.cache.read(attacked)
    if findings is None:
        figures = {str(cell.attack): bootstrap.values(sitting.results[cell]) for cell in attacked}
        with titled_progress() as report:
            findings = sitting.exam.audit(attacked[0].epsilon, figures, report)
        sitting.cache.write(attacked, findings)
    return findings


def _file(sitting: Sitting, cell: Cell, outcome: Outcome) -> None:
    resamples = bootstrap.resample(outcome, sitting.exam.groups)
    record = {
        "figures": outcome.figures,
        "resamples": {name: row.tolist() for name, row in resamples.items()},
    }
    sitting.cache.write(cell, record)
    sitting.results[cell] = _with_resamples(record)


def _with_resamples(record: Metrics) -> bootstrap.Tree:
    figures = record["figures"]
    return figures | {
        name: np.array([figures[name], *row], float) for name, row in record["resamples"].items()
    }

"""Scores cells one after another, under a progress bar, and skips those that are done."""

import concurrent.futures
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from keras_advrobust.errors import UserError, first_few
from keras_advrobust.evaluation import bootstrap
from keras_advrobust.evaluation.cache import ResultCache
from keras_advrobust.interfaces import (
    Condition,
    EvalData,
    EvalResult,
    Evaluator,
    Metrics,
    Predictor,
)
from keras_advrobust.utils.subsets import subset_by_key
from keras_advrobust.utils.terminal import console, log, progress_bar, titled_progress


@dataclasses.dataclass
class EvalJob:
    """One model on one test set."""

    title: str
    evaluator: Evaluator
    available_images: int  # before `max_images`
    problems: list[str]  # what reading the set left out or assumed
    cells: Sequence[Condition]
    cache: ResultCache
    results: dict[Condition, bootstrap.Tree] = dataclasses.field(default_factory=dict)


def sweep(jobs: Sequence[EvalJob]) -> None:
    """Fills in each job's results."""
    missing = []
    for job in jobs:
        for cell in job.cells:
            if record := job.cache.read(cell):
                job.results[cell] = _with_resamples(record)
            else:
                missing.append((job, cell))
    total = sum(len(job.cells) for job in jobs)
    if len(missing) < total:
        log.info(f"{total - len(missing)} of the {total} cells were scored before, and are kept.")
    # A cell is resampled on another thread, so that an accelerator can go on to the next.
    with progress_bar(transient=True) as bar, concurrent.futures.ThreadPoolExecutor(1) as writer:
        task = bar.add_task("Cells", total=total, completed=total - len(missing), status="")
        filing = writer.submit(lambda: None)
        for done, (job, cell) in enumerate(missing, total - len(missing)):
            title = f"{job.title}: {cell}"

            def progress(remark: str, share: float, done: int = done, title: str = title) -> None:
                bar.update(task, completed=done + share, status=f"{title} {remark}")

            if not console.is_terminal:
                log.info(f"Condition {done + 1} of {total}, {title}")
            progress("", 0)
            outcome = job.evaluator.score(cell, progress)
            filing.result()
            filing = writer.submit(_file, job, cell, outcome)
        filing.result()


def check_masking(job: EvalJob, attacked: Sequence[Condition]) -> Metrics:
    """The task's checks on the attacks, once their cells are scored."""
    if not attacked:
        return {}
    findings = job.cache.read(attacked)
    if findings is None:
        figures = {str(cell.attack): bootstrap.values(job.results[cell]) for cell in attacked}
        with titled_progress() as report:
            findings = job.evaluator.check_masking(attacked[0].epsilon, figures, report)
        job.cache.write(attacked, findings)
    return findings


def _file(job: EvalJob, cell: Condition, outcome: EvalResult) -> None:
    resamples = bootstrap.resample(outcome, job.evaluator.groups)
    record = {
        "figures": outcome.figures,
        "resamples": {name: row.tolist() for name, row in resamples.items()},
    }
    job.cache.write(cell, record)
    job.results[cell] = _with_resamples(record)


def _with_resamples(record: Metrics) -> bootstrap.Tree:
    figures = record["figures"]
    return figures | {
        name: np.array([figures[name], *row], float) for name, row in record["resamples"].items()
    }


def make_jobs(
    models: Mapping[str, Predictor],
    max_images: int | None,
    cache: Path | None,
    data: EvalData,
    cells: list[Condition],
    title_suffix: str = "",
) -> dict[str, EvalJob]:
    evaluators = {name: model.make_evaluator(data) for name, model in models.items()}
    problems = list(dict.fromkeys(str(x) for each in evaluators.values() for x in each.problems))
    _require_comparable(evaluators, data)
    jobs = {}
    for name, whole in evaluators.items():
        evaluator = at_most(whole, max_images)
        kept = ResultCache(cache, models[name], evaluator)
        jobs[name] = EvalJob(name + title_suffix, evaluator, len(whole.keys), problems, cells, kept)
    return jobs


def _require_comparable(evaluators: Mapping[str, Evaluator], data: EvalData) -> None:
    (first_name, first), *others = evaluators.items()
    for name, evaluator in others:
        if odd := sorted(set(evaluator.class_names) ^ set(first.class_names)):
            raise UserError(
                f"Only one of {first_name} and {name} knows {first_few(odd)}, so their scores on "
                f"{data.path} would not compare. Evaluate them separately."
            )
        if list(evaluator.keys) != list(first.keys):
            raise UserError(
                f"{first_name} and {name} select different images of {data.path}, so their scores "
                "would not compare. Evaluate them separately."
            )


def at_most(evaluator: Evaluator, count: int | None) -> Evaluator:
    """A fixed random subset of `count` images, which contains every smaller one."""
    keys = evaluator.keys
    if count is None or count >= len(keys):
        return evaluator
    return evaluator.subset(subset_by_key(keys, count))

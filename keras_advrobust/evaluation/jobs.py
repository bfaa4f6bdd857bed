"""Makes an evaluation job for each model and data set, and scores the conditions not yet cached."""

import concurrent.futures
import dataclasses
import functools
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
    conditions: Sequence[Condition]
    cache: ResultCache
    results: dict[Condition, bootstrap.Sampled] = dataclasses.field(default_factory=dict)


def make_jobs(
    models: Mapping[str, Predictor],
    max_images: int | None,
    cache: Path | None,
    data: EvalData,
    conditions: list[Condition],
    title_suffix: str = "",
) -> dict[str, EvalJob]:
    """Makes one job for each model, all on the same images."""
    evaluators = {name: model.make_evaluator(data) for name, model in models.items()}
    problems = list(dict.fromkeys(str(x) for each in evaluators.values() for x in each.problems))
    _require_comparable(evaluators, data)
    jobs = {}
    for name, whole in evaluators.items():
        evaluator = limit_images(whole, max_images)
        title, results = name + title_suffix, ResultCache(cache, models[name], evaluator)
        jobs[name] = EvalJob(title, evaluator, len(whole.keys), problems, conditions, results)
    return jobs


def run_jobs(jobs: Sequence[EvalJob]) -> None:
    """Fills in each job's results."""
    missing = []
    for job in jobs:
        for condition in job.conditions:
            if record := job.cache.read(condition):
                job.results[condition] = _with_resamples(record)
            else:
                missing.append((job, condition))
    total = sum(len(job.conditions) for job in jobs)
    if len(missing) < total:
        log.info(f"{total - len(missing)} of the {total} conditions are already scored.")
    # The bootstrap runs on another thread, so that an accelerator can start the next condition.
    with progress_bar(transient=True) as bar, concurrent.futures.ThreadPoolExecutor(1) as writer:
        task = bar.add_task("Conditions", total=total, completed=total - len(missing), status="")

        def show_progress(done: int, title: str, detail: str, fraction: float) -> None:
            bar.update(task, completed=done + fraction, status=f"{title} {detail}")

        saving = writer.submit(lambda: None)
        for done, (job, condition) in enumerate(missing, total - len(missing)):
            title = f"{job.title}: {condition}"
            progress = functools.partial(show_progress, done, title)
            if not console.is_terminal:
                log.info(f"Condition {done + 1} of {total}, {title}")
            progress("", 0)
            result = job.evaluator.score(condition, progress)
            saving.result()
            saving = writer.submit(_save_result, job, condition, result)
        saving.result()


def check_masking(job: EvalJob, attacked: Sequence[Condition]) -> Metrics:
    """Runs the task's checks for gradient masking, after the attacks have been scored."""
    if not attacked:
        return {}
    findings = job.cache.read(attacked)
    if findings is None:
        metrics = {str(each.attack): bootstrap.values(job.results[each]) for each in attacked}
        with titled_progress() as report:
            findings = job.evaluator.check_masking(attacked[0].epsilon, metrics, report)
        job.cache.write(attacked, findings)
    return findings


def limit_images(evaluator: Evaluator, count: int | None) -> Evaluator:
    """A fixed random subset of `count` images, which contains every smaller one."""
    keys = evaluator.keys
    if count is None or count >= len(keys):
        return evaluator
    return evaluator.subset(subset_by_key(keys, count))


def _save_result(job: EvalJob, condition: Condition, result: EvalResult) -> None:
    resamples = bootstrap.resample(result, job.evaluator.groups)
    record = {
        "metrics": result.metrics,
        "resamples": {name: row.tolist() for name, row in resamples.items()},
    }
    job.cache.write(condition, record)
    job.results[condition] = _with_resamples(record)


def _with_resamples(record: Metrics) -> bootstrap.Sampled:
    metrics = record["metrics"]
    return metrics | {
        name: np.array([metrics[name], *row], float) for name, row in record["resamples"].items()
    }


def _require_comparable(evaluators: Mapping[str, Evaluator], data: EvalData) -> None:
    (first_name, first), *others = evaluators.items()
    for name, evaluator in others:
        if unshared := sorted(set(evaluator.class_names) ^ set(first.class_names)):
            raise UserError(
                f"Only one of {first_name} and {name} knows {first_few(unshared)}, so their "
                f"scores on {data.path} are not comparable. Evaluate them separately."
            )
        if list(evaluator.keys) != list(first.keys):
            raise UserError(
                f"{first_name} and {name} select different images of {data.path}, so their scores "
                "are not comparable. Evaluate them separately."
            )

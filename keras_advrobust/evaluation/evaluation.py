"""Scores and compares models."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from keras_advrobust.errors import UserError
from keras_advrobust.evaluation import bootstrap
from keras_advrobust.evaluation.jobs import check_masking, limit_images, make_jobs, run_jobs
from keras_advrobust.evaluation.plan import EvalPlan, Request, make_plan
from keras_advrobust.evaluation.summary import summarize
from keras_advrobust.interfaces import (
    Condition,
    EvalData,
    Evaluator,
    GalleryItem,
    Metrics,
    Predictor,
)
from keras_advrobust.layers.precision import precision
from keras_advrobust.utils.runtime import without_tf32
from keras_advrobust.utils.terminal import log, track

_GALLERY_IMAGES = 3
_GALLERY_CORRUPTIONS = ("gaussian_noise", "motion_blur", "fog")
_GALLERY_SEVERITY = 3

Gallery = dict[str, dict[Condition, list[GalleryItem]]]
"""The same few images, by model and then by condition."""


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The metrics of one or more models.

    Attributes:
        models: Each model's metrics. The first model is the baseline.
        differences: Each other model's scores minus the baseline's.
    """

    models: dict[str, Metrics]
    differences: dict[str, Metrics]
    plan: EvalPlan
    evaluators: dict[str, Evaluator]

    def as_metrics(self) -> Metrics:
        """The content of metrics.json."""
        baseline = next(iter(self.models))
        if not self.differences:
            return self.models[baseline]
        return {"baseline": baseline, "models": self.models, "differences": self.differences}

    @without_tf32()
    def draw_gallery(self) -> Gallery:
        """Runs each model on a few images: clean, under some corruptions, and attacked."""
        by_name: dict[str | None, Condition] = {}
        nearest = sorted(self.plan.corrupted, key=lambda c: abs(c.severity - _GALLERY_SEVERITY))
        for condition in nearest:
            by_name.setdefault(condition.corruption, condition)
        corrupted = sorted(by_name.values(), key=lambda c: c.corruption not in _GALLERY_CORRUPTIONS)
        attacked = sorted(self.plan.attacked, key=lambda condition: condition.attack != "pgd")
        shown = [Condition(), *corrupted[: len(_GALLERY_CORRUPTIONS)], *attacked[:1]]
        gallery = {}
        for name, evaluator in track(self.evaluators.items(), "Drawing", len(self.evaluators)):
            subset = limit_images(evaluator, _GALLERY_IMAGES)
            gallery[name] = {condition: subset.gallery_items(condition) for condition in shown}
        return gallery


@without_tf32()
def evaluate(
    models: Mapping[str, Predictor], request: Request, cache: Path | None = None
) -> Evaluation:
    """Scores models on the same images, leaving out those that any of them trained on.

    Args:
        models: The models by name. The first is the baseline.
        request: What to measure.
        cache: A folder for each condition's result, from which a second call resumes.
    """
    plan = make_plan(request, models)
    data = EvalData(
        request.data,
        request.split,
        Path(request.images) if request.images else None,
        trained_on=set().union(*(model.trained_on for model in models.values())),
        validated_on=set().union(*(model.validated_on for model in models.values())),
        options=request.task_options(),
    )
    jobs_on = functools.partial(make_jobs, models, request.max_images, cache)
    with contextlib.ExitStack() as stack:
        for model in models.values():  # mixed precision loses gradients, which fakes robustness
            stack.enter_context(precision(model.network, "float32"))
        main, shifted = jobs_on(data, plan.main_conditions()), {}
        for name, path in zip(short_names(request.shifted), request.shifted, strict=True):
            other = dataclasses.replace(data, path=path, split=None, images=None)
            shifted[name] = jobs_on(other, plan.shifted_conditions(), f" on {name}")
        run_jobs([job for test_set in (main, *shifted.values()) for job in test_set.values()])
        sampled = {}
        for name, job in main.items():
            others = {title: test_set[name] for title, test_set in shifted.items()}
            sampled[name] = summarize(plan, job, others) | check_masking(job, plan.attacked)
            for finding in sampled[name].get("masking_checks", ()):
                if finding["suspicious"]:
                    log.warning(f"{name}: {finding['message']}")
    baseline, *compared = sampled
    return Evaluation(
        {
            n: bootstrap.values(x) | {"intervals": bootstrap.intervals(x)}
            for n, x in sampled.items()
        },
        {name: bootstrap.differences(sampled[name], sampled[baseline]) for name in compared},
        plan,
        {name: job.evaluator for name, job in main.items()},
    )


def short_names(paths: Sequence[object]) -> list[str]:
    """The shortest unique ending of each path. A file keeps its folder's name."""
    whole = [PurePath(os.path.abspath(str(path))) for path in paths]  # noqa: PTH100
    for path, absolute in zip(paths, whole, strict=True):
        if whole.count(absolute) > 1:
            raise UserError(f"{path} is given twice. Give it once.")

    def name(path: PurePath) -> str:
        length = 2 if Path(path).is_file() else 1
        while sum(other.parts[-length:] == path.parts[-length:] for other in whole) > 1:
            length += 1
        return PurePath(*path.parts[-length:]).as_posix()

    return list(map(name, whole))

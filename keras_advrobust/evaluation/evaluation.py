"""Scores models and gathers their figures."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from keras_advrobust.errors import UserError
from keras_advrobust.evaluation import bootstrap
from keras_advrobust.evaluation.jobs import at_most, check_masking, make_jobs, sweep
from keras_advrobust.evaluation.plan import EvalPlan, Request, make_plan
from keras_advrobust.evaluation.summary import summarize
from keras_advrobust.interfaces import Condition, EvalData, Evaluator, Metrics, Panel, Predictor
from keras_advrobust.layers.precision import precision
from keras_advrobust.utils.runtime import without_tf32
from keras_advrobust.utils.terminal import log, track

_GALLERY_IMAGES = 3
_GALLERY_CORRUPTIONS = ("gaussian_noise", "motion_blur", "fog")
_GALLERY_SEVERITY = 3

Gallery = dict[str, dict[Condition, list[Panel]]]
"""By model and cell, the panels of the same few images."""


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The figures of one or more models.

    Attributes:
        models: Each model's figures. The first model is the baseline.
        differences: Each other model's scores less the baseline's.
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
        for cell in sorted(self.plan.corrupted, key=lambda c: abs(c.severity - _GALLERY_SEVERITY)):
            by_name.setdefault(cell.corruption, cell)
        corrupted = sorted(by_name.values(), key=lambda c: c.corruption not in _GALLERY_CORRUPTIONS)
        attacked = sorted(self.plan.attacked, key=lambda cell: cell.attack != "pgd")
        cells = [Condition(), *corrupted[: len(_GALLERY_CORRUPTIONS)], *attacked[:1]]
        gallery = {}
        for name, evaluator in track(self.evaluators.items(), "Drawing", len(self.evaluators)):
            few = at_most(evaluator, _GALLERY_IMAGES)
            gallery[name] = {cell: few.illustrate(cell) for cell in cells}
        return gallery


@without_tf32()
def evaluate(
    models: Mapping[str, Predictor], request: Request, cache: Path | None = None
) -> Evaluation:
    """Scores named models, less any images that one of them trained on.

    Args:
        cache: A folder for finished cells, from which a second call goes on.
    """
    plan = make_plan(request, models)
    with contextlib.ExitStack() as stack:
        for model in models.values():  # 16 bits lose gradients, which would pass for robustness
            stack.enter_context(precision(model.network, "float32"))
        return _evaluate(models, request, plan, cache)


def _evaluate(
    models: Mapping[str, Predictor], request: Request, plan: EvalPlan, cache: Path | None
) -> Evaluation:
    trained_on = set().union(*(model.trained_on for model in models.values()))
    validated_on = set().union(*(model.validated_on for model in models.values()))

    images = Path(request.images) if request.images else None
    data = EvalData(request.data, request.split, images, trained_on, request.window, validated_on)
    seat_on = functools.partial(make_jobs, models, request.max_images, cache)
    main = seat_on(data, plan.main_cells())
    shifted = {
        name: seat_on(
            dataclasses.replace(data, path=path, split=None, images=None),
            plan.shifted_cells(),
            f" on {name}",
        )
        for name, path in zip(short_names(request.shifted), request.shifted, strict=True)
    }
    sweep([job for test_set in (main, *shifted.values()) for job in test_set.values()])

    trees = {}
    for name, job in main.items():
        others = {title: test_set[name] for title, test_set in shifted.items()}
        trees[name] = summarize(plan, job, others) | check_masking(job, plan.attacked)
        for finding in trees[name].get("masking_checks", ()):
            if finding["suspicious"]:
                log.warning(f"{name}: {finding['message']}")
    baseline, *rivals = trees
    return Evaluation(
        {
            name: bootstrap.values(tree) | {"intervals": bootstrap.intervals(tree)}
            for name, tree in trees.items()
        },
        {name: bootstrap.differences(trees[name], trees[baseline]) for name in rivals},
        plan,
        {name: job.evaluator for name, job in main.items()},
    )


def short_names(paths: Sequence[object]) -> list[str]:
    """The shortest endings that tell the paths apart. A file keeps its folder's name."""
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

"""How a run's steps are divided into stages, and where it validates."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import TrainingStage
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.training.history import History


class TrainingPlan(NamedTuple):
    """The length of each stage, as run.json stores it."""

    stage_steps: list[int]
    further_steps: list[int]  # a repeat of the last stage for each extension of a finished run

    @property
    def steps(self) -> int:
        return sum(self.stage_steps) + sum(self.further_steps)

    @property
    def latest_start(self) -> int:
        """The step after which the last stage, or its last extension, begins."""
        return self.steps - (self.further_steps or self.stage_steps)[-1]

    def validation_steps(self, evaluations: int) -> list[int]:
        """Each stage's end, and evenly spaced steps except those very close to an end."""
        ends = set(itertools.accumulate([*self.stage_steps, *self.further_steps])) - {0}
        start = self.latest_start if self.further_steps else 0
        length = self.steps - start
        even = {start + max(1, length * number // evaluations) for number in range(1, evaluations)}
        margin = length / evaluations / 10
        return sorted(ends | {step for step in even if all(abs(step - e) > margin for e in ends)})


def is_finished(run: RunFolder, history: History, steps: int, patience: int | None) -> bool:
    """Whether a stored run has ended, and `steps` asks for no more than it was given."""
    plan = _stored_plan(run)
    is_validated = any(entry["step"] == plan.steps for entry in history)
    return steps <= plan.steps and (
        is_validated or history.has_stalled(plan.latest_start, patience)
    )


def plan_run(
    stages: Sequence[TrainingStage],
    run: RunFolder,
    steps: int,
    history: History,
    patience: int | None,
) -> TrainingPlan:
    """Divides `steps` among the stages. On resuming, a new length changes only the last stage."""
    planned = [math.floor(stage.fraction * steps) for stage in stages[:-1]]
    if not run.has_checkpoint():
        return TrainingPlan([*planned, steps - sum(planned)], [])
    plan = _stored_plan(run)
    earlier, done = plan.stage_steps[:-1], run.checkpoint_step()
    if steps == plan.steps and len(earlier) == len(planned):
        return plan
    if steps < done:
        raise UserError(
            f"{run.path} has taken {done} steps already, and the settings ask for {steps}. "
            "Raise `epochs` or `steps`, or choose another `model_dir`."
        )
    # Extending a trial run of a few steps would all but skip the first stages.
    is_trial = sum(earlier) < sum(planned) / 10
    if len(earlier) != len(planned) or is_trial or steps <= plan.latest_start:
        raise UserError(
            f"{run.path} holds a run whose stages do not suit this length. "
            "Choose another `model_dir`."
        )
    has_stopped = steps > plan.steps and history.has_stalled(plan.latest_start, patience)
    has_ended = has_stopped or done == plan.steps
    end = done if has_ended else steps
    (plan.further_steps or plan.stage_steps)[-1] = end - plan.latest_start
    if has_ended:
        plan.further_steps.append(steps - done)
    return plan


def _stored_plan(run: RunFolder) -> TrainingPlan:
    manifest = run.read_manifest()
    return TrainingPlan(manifest["stage_steps"], manifest["further_steps"])

"""Trains a task into a run folder, or resumes it there."""

import contextlib
import io
import json
import math

import orbit

from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Metrics, Predictor, Task
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.settings import require_count, require_positive
from keras_advrobust.terminal import log
from keras_advrobust.training.optimization import Optimization
from keras_advrobust.training.progress import training_progress
from keras_advrobust.training.runners import Evaluator, Trainer
from keras_advrobust.training.state import Phase, TrainingState

_MOST_STEPS_PER_SUMMARY = 100
_SAME_DATA_SHARE = 0.9  # leaves room to mend or remove a few images before resuming


def train(
    task: Task,
    run: RunFolder,
    *,
    batch_size: int,
    epochs: float,
    steps: int | None = None,
    optimization: Optimization | None = None,
    average_decay: float = 0.9998,
    evaluations: int = 10,
    patience: int | None = None,
    seed: int = 0,
    config: str = "",
) -> Metrics:
    """Runs the loop, and returns the best model's validation metrics.

    Args:
        steps: Overrides `epochs`.
        average_decay: Of the weight average, which is what gets validated and saved.
        evaluations: How many times to validate and checkpoint, evenly spaced.
        patience: Stop after this many validations in a row fall short of the last stage's best.
        seed: For the order and augmentation of the data.
        config: Kept in the run folder as the record of its settings.
    """
    require_count("BATCH_SIZE", batch_size)
    require_count("train.evaluations", evaluations)
    if patience is not None:
        require_count("train.patience", patience)
    steps_per_epoch = task.training_size / batch_size
    if steps is None:
        require_positive("EPOCHS", epochs)
        steps = math.ceil(epochs * steps_per_epoch)
    require_count("STEPS", steps)
    phases, stage_steps = [], _stage_steps(task, run, steps)
    for stage, length in zip(task.stages, stage_steps, strict=True):
        if length:
            optimizer = (optimization or Optimization()).build(
                batch_size, length, steps_per_epoch, task.backbone_variables, stage.rate_factor
            )
            phases.append(Phase(stage.name, stage.make_model(length), optimizer, length))
    state = TrainingState(phases, average_decay)
    first_step = _start_or_resume(run, state, task.predictor)
    run.create(config, task.predictor, stage_steps)
    stops = _validation_steps(state.phase_ends, evaluations)

    # The Controller prints a line of its own for every loop.
    quiet = contextlib.redirect_stdout(io.StringIO())
    with training_progress(first_step, steps) as on_step, task.naming_unreadable_inputs(), quiet:
        batches = task.batches(batch_size, seed, first_step)
        trainer = Trainer(state, batches, batch_size, run, on_step)
        evaluator = Evaluator(task, state, run, next(iter(task.batches(batch_size, seed, 0))))
        steps_per_summary = min(max(steps // 100, 1), _MOST_STEPS_PER_SUMMARY)
        controller = orbit.Controller(
            global_step=state.step,
            trainer=trainer,
            evaluator=evaluator,
            steps_per_loop=steps_per_summary,
            summary_interval=steps_per_summary,
            summary_dir=str(run.path / "train"),
            eval_summary_dir=str(run.path / "validation"),
        )
        for stop in [stop for stop in stops if stop >= first_step] or [first_step]:
            if patience is not None and evaluator.evaluations_since_best() >= patience:
                log.info(
                    f"Stopping early: no better score in {patience} validations (train.patience)."
                )
                break
            if state.step < stop:
                if len(phases) > 1 and int(state.step) in (first_step, *state.phase_ends):
                    log.info(f"Stage: {state.next_phase().name} training.")
                controller.train(stop)
                trainer.save_checkpoint()
            if not evaluator.is_up_to_date():
                controller.evaluate()
    evaluator.warn_if_an_earlier_stage_was_better()
    return json.loads(run.metrics.read_bytes())


def _validation_steps(stage_ends: list[int], evaluations: int) -> list[int]:
    """Each stage's end, and evenly spaced steps that are not right beside one."""
    steps = stage_ends[-1]
    even = {max(1, steps * number // evaluations) for number in range(1, evaluations)}
    margin = steps / evaluations / 10
    apart = {step for step in even if all(abs(step - end) > margin for end in stage_ends)}
    return sorted(apart.union(stage_ends))


def _stage_steps(task: Task, run: RunFolder, steps: int) -> list[int]:
    """The last stage takes what the others leave, so only it grows when a run is extended."""
    earlier = [math.floor(stage.share * steps) for stage in task.stages[:-1]]
    if run.has_checkpoint():
        planned, earlier = earlier, run.read_manifest()["stage_steps"][:-1]
        # A trial of a few steps must not stand in for the real run's first stages.
        if len(earlier) != len(planned) or not sum(planned) / 2 <= sum(earlier) < steps:
            raise UserError(
                f"{run.path} holds a run whose stages do not suit this length. "
                "Choose another --model_dir."
            )
    return [*earlier, steps - sum(earlier)]


def _start_or_resume(run: RunFolder, state: TrainingState, predictor: Predictor) -> int:
    if not run.has_checkpoint():
        run.require_unused()
        return 0
    manifest = run.read_manifest()
    before, now = set(manifest["trained_on"]), predictor.trained_on
    is_same_data = len(before & now) >= _SAME_DATA_SHARE * max(len(before), len(now))
    if not is_same_data or manifest["classes"] != predictor.metadata()["classes"]:
        raise UserError(f"{run.path} was trained on other data. Choose another --model_dir.")
    predictor.trained_on |= before
    state.restore(run.checkpoints)
    log.info(f"Resuming {run.path} at step {int(state.step)}.")
    return int(state.step)

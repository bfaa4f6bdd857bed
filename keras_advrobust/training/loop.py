"""Trains a task into a run folder, or resumes it there."""

import contextlib
import datetime
import io
import json
import math
import time
from collections.abc import Callable, Iterator

import orbit
import tensorflow as tf

from keras_advrobust import distributed
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Metrics, Task
from keras_advrobust.layers.precision import precision
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.training.execution import Execution
from keras_advrobust.training.history import History
from keras_advrobust.training.optimization import Optimization
from keras_advrobust.training.plan import TrainingPlan, is_finished, plan_run
from keras_advrobust.training.resuming import data_record, restore_task
from keras_advrobust.training.run_lock import locked
from keras_advrobust.training.state import Phase, TrainingState
from keras_advrobust.training.trainer import Trainer
from keras_advrobust.training.validator import Validator
from keras_advrobust.utils.terminal import console, log, progress_bar
from keras_advrobust.utils.validation import require_count, require_positive

_MOST_STEPS_PER_SUMMARY = 100


def train(
    task: Task,
    run: RunFolder,
    *,
    batch_size: int,
    epochs: float,
    steps: int | None = None,
    optimization: Optimization | None = None,
    execution: Execution | None = None,
    average_decay: float = 0.9998,
    evaluations: int = 10,
    patience: int | None = None,
    seed: int = 0,
    config: str = "",
) -> Metrics:
    """Runs the loop on the strategy in scope, in which the task must have been built.

    Args:
        batch_size: Over all replicas.
        steps: Overrides `epochs`.
        average_decay: Of the weight average, which is what gets validated and saved.
        evaluations: How many times to validate and checkpoint, evenly spaced.
        patience: Stop after this many validations in a row fall short of the last stage's best.
        seed: For the order and augmentation of the data.
        config: Kept in the run folder as the record of its settings.

    Returns:
        The best model's validation metrics.
    """
    require_count("BATCH_SIZE", batch_size)
    require_count("train.evaluations", evaluations)
    if patience is not None:
        require_count("train.patience", patience)
    if steps is None:
        require_positive("EPOCHS", epochs)
    else:
        require_count("STEPS", steps)
    execution = (execution or Execution()).decided(task.predictor.network, batch_size)
    strategy = tf.distribute.get_strategy()

    with _holding(run), precision(task.predictor.network, execution.precision):
        manifest = run.read_manifest() if run.has_checkpoint() else {}
        has_changed = bool(manifest) and restore_task(task, run, manifest)
        # A few images more or less must not change the schedule of a run that has begun.
        epoch_size = manifest.get("epoch_size", task.training_size)
        steps = steps or math.ceil(epochs * epoch_size / batch_size)
        history = History.of(run, task.score_path)
        if has_changed:
            _check_changed_data(run, is_finished(run, history, steps, patience))
        plan = plan_run(task.stages, run, steps, history, patience)
        optimization = optimization or Optimization()
        phases = list(_phases(task, plan, optimization, batch_size, epoch_size))
        state = TrainingState(phases, average_decay, execution)
        if manifest:
            state.restore(run.checkpoints)
            log.info(f"Resuming {run.path} at step {state.step}.")
        first_step = state.step
        last_stage_start = sum(plan.stage_steps[:-1])
        batches = strategy.distribute_datasets_from_function(
            lambda context: task.batches(batch_size, seed, first_step, context, last_stage_start)
        )
        sample = task.batches(batch_size, seed, 0).take(1)
        evaluator = Validator(task, state, run, sample, history)
        if len(distributed.from_each_worker(first_step)) > 1:
            raise UserError(f"{run.path} differs between the workers. All must share one folder.")
        record = plan._asdict() | data_record(task) | {"epoch_size": epoch_size}
        if len(distributed.from_each_worker(int(record["data_digest"][:15], 16))) > 1:
            raise UserError("The workers read different images or labels. Run check_data on each.")
        if distributed.is_chief():
            run.create(config, task.predictor, record)
        execution.report(phases[-1].model, batch_size)
        with training_progress(first_step, steps) as on_step, task.naming_unreadable_inputs():
            trainer = Trainer(state, batches, batch_size, run, on_step)
            _run(trainer, evaluator, state, run, plan, evaluations, patience)
    if state.step == first_step:
        log.info("The run had finished already. Raise EPOCHS or STEPS to train it further.")
    evaluator.warn_of_a_poor_model()
    distributed.from_each_worker(0)  # waits for the chief to finish writing
    return json.loads(run.metrics.read_bytes())


def _run(
    trainer: Trainer,
    evaluator: Validator,
    state: TrainingState,
    run: RunFolder,
    plan: TrainingPlan,
    evaluations: int,
    patience: int | None,
) -> None:
    first_step, writes = state.step, distributed.is_chief()
    steps_per_summary = min(max(plan.steps // 100, 1), _MOST_STEPS_PER_SUMMARY)
    # The Controller prints a line of its own for every loop.
    with contextlib.redirect_stdout(io.StringIO()):
        controller = orbit.Controller(
            global_step=state.average.updates,
            trainer=trainer,
            evaluator=evaluator,
            steps_per_loop=steps_per_summary,
            summary_interval=steps_per_summary,
            summary_dir=str(run.path / "train") if writes else None,
            eval_summary_dir=str(run.path / "validation") if writes else None,
        )
        for stop in [step for step in plan.validation_steps(evaluations) if step >= first_step]:
            if evaluator.history.has_stalled(plan.latest_start, patience):
                log.info(
                    f"Stopping early: no better score in {patience} validations (train.patience)."
                )
                break
            if state.step < stop:
                if len(state.phases) > 1 and state.step in (first_step, *state.phase_ends):
                    log.info(f"Stage: {state.next_phase().name} training.")
                with trainer.stop_request.deferring():  # a validation has nothing unsaved to lose
                    controller.train(stop)
                    trainer.save_checkpoint()
            if not evaluator.is_up_to_date():
                controller.evaluate()


@contextlib.contextmanager
def _holding(run: RunFolder) -> Iterator[None]:
    if not distributed.is_chief():
        yield
        return
    if not run.is_run():
        run.require_unused()  # before the lock's file goes there
    with locked(run.path):
        if not run.has_checkpoint():
            run.require_unused()
        run.remove_leftovers()
        yield


def _phases(
    task: Task, plan: TrainingPlan, optimization: Optimization, batch_size: int, epoch_size: int
) -> Iterator[Phase]:
    for stage, length in zip(task.stages, plan.stage_steps, strict=True):
        further = plan.further_steps if stage is task.stages[-1] else []
        if length:
            optimizer = optimization.build(
                batch_size,
                length,
                epoch_size / batch_size,
                task.backbone_variables,
                stage.rate_factor,
                further,
                task.early_variables,
            )
            yield Phase(stage.name, stage.make_model(length), optimizer, length + sum(further))


def _check_changed_data(run: RunFolder, has_finished: bool) -> None:
    if has_finished:
        raise UserError(
            f"{run.path} has finished, and its images or labels have changed since. To train on "
            f"them, choose another --model_dir, with INIT_FROM='{run.path}' to start from it."
        )
    log.warning("Some images or labels have changed since this run began. It goes on with them.")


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

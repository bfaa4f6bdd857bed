"""The training loop: it sets up or resumes a run, and alternates training with validation."""

import contextlib
import datetime
import io
import itertools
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
from keras_advrobust.training.resuming import describe_data, restore_task
from keras_advrobust.training.run_lock import lock_folder
from keras_advrobust.training.state import Phase, TrainingState
from keras_advrobust.training.trainer import Trainer
from keras_advrobust.training.validator import Validator
from keras_advrobust.utils.terminal import console, log, progress_bar
from keras_advrobust.utils.validation import require_count, require_positive

_MAX_STEPS_PER_SUMMARY = 100
_SECONDS_BETWEEN_LOG_LINES = 60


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
    """Trains a task, or resumes it if the run folder has a checkpoint.

    Args:
        task: The model and its data. Build it in the scope of the same distribution strategy.
        run: Where checkpoints, models, metrics and TensorBoard events go.
        batch_size: The global batch size, over all replicas.
        epochs: The length of the run, in passes over the training set.
        steps: The length of the run, in steps. It overrides `epochs`.
        optimization: The optimizer and its learning-rate schedule.
        execution: Mixed precision, micro-batches and the other hardware settings.
        average_decay: The decay of the weights' EMA, which is what gets validated and saved.
        evaluations: How many times to validate and checkpoint, evenly spaced.
        patience: Stop after this many validations in a row fall short of the last stage's best.
        seed: Decides the order and the augmentation of the data.
        config: The text to store in the run folder as the record of its settings.

    Returns:
        The best model's validation metrics.
    """
    require_count("`batch_size`", batch_size)
    require_count("train.evaluations", evaluations)
    if patience is not None:
        require_count("train.patience", patience)
    if steps is None:
        require_positive("`epochs`", epochs)
    else:
        require_count("`steps`", steps)
    execution = (execution or Execution()).resolve(task.predictor.network, batch_size)
    strategy = tf.distribute.get_strategy()

    with _claim_run_folder(run), precision(task.predictor.network, execution.precision):
        manifest = run.read_manifest() if run.has_checkpoint() else {}
        data_changed = bool(manifest) and restore_task(task, run, manifest)
        # A few images more or less must not change the schedule of a run that has begun.
        epoch_size = manifest.get("epoch_size", task.training_size)
        steps = steps or math.ceil(epochs * epoch_size / batch_size)
        history = History.load(run, task.score_path)
        if data_changed and is_finished(run, history, steps, patience):
            raise UserError(
                f"{run.path} has finished, and its images or labels have changed since. To train "
                f"on them, choose another `model_dir`, with `init_from='{run.path}'` to start "
                "from it."
            )
        if data_changed:
            log.warning(
                "Some images or labels have changed since this run began. It goes on with them."
            )
        plan = plan_run(task.stages, run, steps, history, patience)
        optimization = optimization or Optimization()
        phases = list(build_phases(task, plan, optimization, batch_size, epoch_size))
        state = TrainingState(phases, average_decay, execution)
        if manifest:
            state.restore(run.checkpoints)
            log.info(f"Resuming {run.path} at step {state.step}.")
        first_step = state.step
        stage_starts = list(itertools.accumulate(plan.stage_steps[:-1], initial=0))
        batches = strategy.distribute_datasets_from_function(
            lambda context: task.batches(batch_size, seed, first_step, context, stage_starts)
        )
        sample = task.batches(batch_size, seed, 0).take(1)
        validator = Validator(task, state, run, sample, history)
        if len(distributed.gather_from_workers(first_step)) > 1:
            raise UserError(f"{run.path} differs between the workers. All must share one folder.")
        record = plan._asdict() | describe_data(task) | {"epoch_size": epoch_size}
        if len(distributed.gather_from_workers(int(record["data_digest"][:15], 16))) > 1:
            raise UserError("The workers read different images or labels. Run check_data on each.")
        if distributed.is_chief():
            run.create(config, task.predictor, record)
        execution.report(phases[-1].model, batch_size)
        with _progress(first_step, steps) as on_step, task.explain_read_errors():
            trainer = Trainer(state, batches, batch_size, run, on_step)
            _train_and_validate(trainer, validator, state, run, plan, evaluations, patience)
    if state.step == first_step:
        log.info("The run had finished already. Raise `epochs` or `steps` to train it further.")
    validator.warn_if_model_is_poor()
    distributed.gather_from_workers(0)  # waits for the chief to finish writing
    return json.loads(run.metrics.read_bytes())


def _train_and_validate(
    trainer: Trainer,
    validator: Validator,
    state: TrainingState,
    run: RunFolder,
    plan: TrainingPlan,
    evaluations: int,
    patience: int | None,
) -> None:
    first_step, is_chief = state.step, distributed.is_chief()
    steps_per_summary = min(max(plan.steps // 100, 1), _MAX_STEPS_PER_SUMMARY)
    # Orbit prints a line for every loop, which would break up the progress bar.
    with contextlib.redirect_stdout(io.StringIO()):
        controller = orbit.Controller(
            global_step=state.average.updates,
            trainer=trainer,
            evaluator=validator,
            steps_per_loop=steps_per_summary,
            summary_interval=steps_per_summary,
            summary_dir=str(run.path / "train") if is_chief else None,
            eval_summary_dir=str(run.path / "validation") if is_chief else None,
        )
        for stop in [step for step in plan.validation_steps(evaluations) if step >= first_step]:
            if validator.history.has_stalled(plan.latest_start, patience):
                log.info(
                    f"Stopping early: no better score in {patience} validations (train.patience)."
                )
                break
            if state.step < stop:
                if len(state.phases) > 1 and state.step in (first_step, *state.phase_ends):
                    log.info(f"Stage: {state.next_phase().name} training.")
                with trainer.stop_request.defer_signals():  # validation can stop at once
                    controller.train(stop)
                    trainer.save_checkpoint()
            if not validator.has_validated_current_step():
                controller.evaluate()


@contextlib.contextmanager
def _claim_run_folder(run: RunFolder) -> Iterator[None]:
    """On the chief, checks that nothing would be overwritten, and locks the folder."""
    if not distributed.is_chief():
        yield
        return
    if not run.is_run():
        run.require_unused()  # before the lock file is created in it
    with lock_folder(run.path):
        if not run.has_checkpoint():
            run.require_unused()
        run.remove_leftovers()
        yield


def build_phases(
    task: Task, plan: TrainingPlan, optimization: Optimization, batch_size: int, epoch_size: int
) -> Iterator[Phase]:
    for stage, length in zip(task.stages, plan.stage_steps, strict=True):
        extensions = plan.further_steps if stage is task.stages[-1] else []
        if length:
            optimizer = optimization.build(
                batch_size,
                length,
                epoch_size / batch_size,
                task.backbone_variables,
                stage.rate_factor,
                extensions,
                task.early_variables,
            )
            yield Phase(stage.name, stage.make_model(length), optimizer, length + sum(extensions))


@contextlib.contextmanager
def _progress(done: int, total: int) -> Iterator[Callable[[float], None]]:
    """Yields a callback for each step's loss. Without a terminal, it logs a line a minute."""
    with progress_bar() as bar:
        task_id = bar.add_task("Training", total=total, completed=done, status="compiling")
        task, logged_at = bar.tasks[0], time.monotonic()

        def on_step(loss: float) -> None:
            nonlocal logged_at
            bar.update(task_id, advance=1, status=f"loss {loss:.3f}")
            is_due = time.monotonic() - logged_at > _SECONDS_BETWEEN_LOG_LINES
            if is_due and task.time_remaining and not console.is_terminal:
                left = datetime.timedelta(seconds=task.time_remaining)
                log.info(f"Step {task.completed:.0f} of {total}: loss {loss:.3f}, {left} left")
                logged_at = time.monotonic()

        yield on_step

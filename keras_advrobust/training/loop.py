"""Trains a task into a run folder, or resumes it there."""

import contextlib
import io
import json
import math

import orbit

from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Metrics, Task
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.settings import require_count, require_positive
from keras_advrobust.terminal import log
from keras_advrobust.training.optimization import Optimization
from keras_advrobust.training.progress import training_progress
from keras_advrobust.training.runners import Evaluator, Trainer
from keras_advrobust.training.state import TrainingState

_MOST_STEPS_PER_SUMMARY = 100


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
        patience: Stop after this many validations in a row fall short of the best.
        seed: For the order and augmentation of the data.
        config: Kept in the run folder as the record of its settings.
    """
    require_count("BATCH_SIZE", batch_size)
    require_count("train.evaluations", evaluations)
    steps_per_epoch = task.training_size / batch_size
    if steps is None:
        require_positive("EPOCHS", epochs)
        steps = math.ceil(epochs * steps_per_epoch)
    require_count("STEPS", steps)
    optimizer = (optimization or Optimization()).build(
        batch_size, steps, steps_per_epoch, task.backbone_weights
    )
    state = TrainingState(task.model, optimizer, average_decay)
    first_step = _start_or_resume(run, state, task.predictor.metadata()["classes"], config)
    stops = sorted({math.ceil(steps * n / evaluations) for n in range(1, evaluations + 1)})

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
                log.info(f"Stopping early: no better score in {patience} validations.")
                break
            if state.step < stop:
                controller.train(stop)
                trainer.save_checkpoint()
            if not evaluator.is_up_to_date():
                controller.evaluate()
    return json.loads(run.metrics.read_bytes())


def _start_or_resume(run: RunFolder, state: TrainingState, classes: object, config: str) -> int:
    if not run.has_checkpoint():
        run.require_unused()
    elif run.read_manifest()["classes"] != classes:
        raise UserError(f"{run.path} was trained on other classes. Choose another --model_dir.")
    else:
        state.restore(run.checkpoints)
        log.info(f"Resuming {run.path} at step {int(state.step)}.")
    run.create(config, classes)
    return int(state.step)

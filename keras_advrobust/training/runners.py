"""The trainer and the evaluator that Orbit's Controller drives."""

import functools
import json
import math
import operator
import shutil
import time
from collections.abc import Callable, Iterator
from typing import Any

import orbit
import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.files import atomic_path, write_json
from keras_advrobust.interfaces import Metrics, Task
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.terminal import log
from keras_advrobust.training.state import TrainingState

_SECONDS_BETWEEN_CHECKPOINTS = 600


class Trainer(orbit.AbstractTrainer):
    """Takes steps, stops on divergence, and checkpoints only what is sound."""

    def __init__(
        self,
        state: TrainingState,
        batches: tf.data.Dataset,
        batch_size: int,
        run: RunFolder,
        on_step: Callable[[float], None],
    ) -> None:
        super().__init__()
        self._state, self._run, self._on_step = state, run, on_step
        self._batches = iter(batches)
        self._batch_size = batch_size
        self._saved_at = time.monotonic()

    def train(self, num_steps: tf.Tensor) -> dict[str, float]:
        model, started = self._state.next_phase().model, time.monotonic()
        model.reset_metrics()
        for _ in range(int(num_steps)):
            logs = self._state.take_step(next(self._batches))
            loss = float(logs["loss"])
            self._require(math.isfinite(loss))
            self._on_step(loss)
            if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
                self.save_checkpoint()
        return {name: float(value) for name, value in logs.items()} | {
            "learning_rate": float(model.optimizer.learning_rate),
            "images_per_second": int(num_steps) * self._batch_size / (time.monotonic() - started),
        }

    def save_checkpoint(self) -> None:
        self._require(self._state.average.is_finite())
        self._state.save(self._run.checkpoints)
        self._saved_at = time.monotonic()

    def _require(self, is_finite: bool) -> None:
        if is_finite:
            return
        message = (
            f"Training diverged at step {int(self._state.step)}: the loss or the weights became "
            "NaN or infinite. Lower LEARNING_RATE or raise BATCH_SIZE."
        )
        if self._run.has_checkpoint():
            message += f" The last good checkpoint in {self._run.checkpoints} is kept."
        if self._run.best_model.exists():
            message += (
                f" To go on from the best model, set INIT_FROM='{self._run.path}' "
                "and choose a new --model_dir."
            )
        raise UserError(message)


class Evaluator(orbit.AbstractEvaluator):
    """Validates the averaged weights, and keeps the last and the latest stage's best."""

    def __init__(self, task: Task, state: TrainingState, run: RunFolder, sample: Any) -> None:
        super().__init__()
        self._task, self._state, self._run = task, state, run
        self._write_summaries = functools.partial(task.write_summaries, sample)

    def evaluate(self, num_steps: tf.Tensor) -> dict[str, float]:
        task, run, step = self._task, self._run, int(self._state.step)
        history, stage = self._history(), self._state.phase_at(step).name
        with self._state.average.swapped_in():
            metrics = task.validate()
            score: Any = functools.reduce(operator.getitem, task.score_path, metrics)
            # A tie goes to the later weights, so a slow start does not count against patience.
            is_best = all(score >= entry["score"] for entry in history if entry["stage"] == stage)
            run.save_model(task.predictor, last=True)
            if is_best:
                self._save_best(metrics | {"step": step, "stage": stage})
            if is_best and stage != self._state.phases[-1].name:
                with atomic_path(run.best_of_stage(stage)) as draft:
                    shutil.copyfile(run.best_model, draft)
            self._write_summaries()
        entry = {"step": step, "stage": stage, "score": score, "best": is_best}
        write_json(run.history, [*history, entry])
        name = " ".join(task.score_path).replace("_", " ")
        log.info(f"Step {step}: validation {name} {100 * score:.1f}{' (best)' if is_best else ''}")
        return dict(_scalars(metrics))

    def is_up_to_date(self) -> bool:
        return any(entry["step"] == self._state.step for entry in self._history())

    def evaluations_since_best(self) -> int:
        """Counts in the last stage only."""
        last_stage = self._state.phases[-1].name
        flags = [entry["best"] for entry in self._history() if entry["stage"] == last_stage]
        return flags[::-1].index(True) if flags else 0

    def warn_if_an_earlier_stage_was_better(self) -> None:
        history = self._history()
        top = max(reversed(history), key=lambda entry: entry["score"])
        if top["stage"] != history[-1]["stage"]:
            log.warning(
                f"The saved model is the {history[-1]['stage']} stage's best, but {top['stage']} "
                f"training had scored higher: {100 * top['score']:.1f} at step {top['step']}. "
                f"To use that model, copy {self._run.best_of_stage(top['stage'])} over model.keras."
            )

    def _history(self) -> list[dict[str, Any]]:
        return json.loads(self._run.history.read_bytes()) if self._run.history.exists() else []

    def _save_best(self, metrics: Metrics) -> None:
        plain = {id(weight) for weight in self._task.predictor.network.weights}
        if auxiliary := [w for w in self._state.weights if id(w) not in plain]:
            self._run.save_auxiliary(auxiliary)
        self._run.save_model(self._task.predictor)
        write_json(self._run.metrics, metrics)


def _scalars(metrics: Metrics, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{name}/")
        elif isinstance(value, float):
            yield f"{prefix}{name}", value

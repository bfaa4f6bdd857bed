"""The evaluator that Orbit's Controller drives."""

import functools
import json
import operator
from collections.abc import Iterator
from typing import Any

import orbit
import tensorflow as tf

from keras_advrobust.distributed import is_chief
from keras_advrobust.files import write_bytes, write_json
from keras_advrobust.interfaces import Metrics, Task
from keras_advrobust.layers.precision import precision
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.terminal import log
from keras_advrobust.training.state import TrainingState


class Evaluator(orbit.AbstractEvaluator):
    """Validates the averaged weights in float32, and keeps the last and the latest stage's best."""

    def __init__(
        self, task: Task, state: TrainingState, run: RunFolder, sample: tf.data.Dataset
    ) -> None:
        super().__init__()
        self._task, self._state, self._run, self._sample = task, state, run, sample
        # Every worker keeps the history, so that all decide alike without waiting for the file.
        self._history: list[dict[str, Any]] = []
        if run.has_checkpoint() and run.history.exists():
            self._history = json.loads(run.history.read_bytes())

    def evaluate(self, num_steps: tf.Tensor) -> dict[str, float]:
        task, step = self._task, self._state.step
        stage = self._state.phase_at(step).name
        with self._state.average.swapped_in(), precision(task.predictor.network, "float32"):
            metrics = task.validate()
            score: Any = functools.reduce(operator.getitem, task.score_path, metrics)
            # A tie goes to the later weights, so a slow start does not count against patience.
            is_best = all(score >= old["score"] for old in self._history if old["stage"] == stage)
            self._history.append({"step": step, "stage": stage, "score": score, "best": is_best})
            if is_chief():
                self._save(metrics | {"step": step, "stage": stage}, is_best)
            task.write_summaries(self._sample.get_single_element())
        name = " ".join(task.score_path).replace("_", " ")
        log.info(f"Step {step}: validation {name} {100 * score:.1f}{' (best)' if is_best else ''}")
        return dict(_scalars(metrics))

    def is_up_to_date(self) -> bool:
        return any(entry["step"] == self._state.step for entry in self._history)

    def failures_since(self, step: int) -> int:
        """How many of the latest validations in a row, all after `step`, were not the best."""
        flags = [entry["best"] for entry in reversed(self._history) if entry["step"] > step]
        return [*flags, True].index(True)

    def warn_if_an_earlier_stage_was_better(self) -> None:
        history = self._history
        top = max(reversed(history), key=lambda entry: entry["score"])
        if top["stage"] != history[-1]["stage"]:
            log.warning(
                f"The saved model is the {history[-1]['stage']} stage's best, but {top['stage']} "
                f"training had scored higher: {100 * top['score']:.1f} at step {top['step']}. "
                f"To use that model, copy {self._run.best_of_stage(top['stage'])} over model.keras."
            )

    def _save(self, metrics: Metrics, is_best: bool) -> None:
        """The history goes last: without its entry, a resumed run validates this step again."""
        run, predictor = self._run, self._task.predictor
        run.save_model(predictor, last=True)
        if is_best:
            plain = {id(weight) for weight in predictor.network.weights}
            if auxiliary := [w for w in self._state.weights if id(w) not in plain]:
                run.save_auxiliary(auxiliary)
            model = run.last_model.read_bytes()
            write_bytes(run.best_model, model)
            if metrics["stage"] != self._state.phases[-1].name:
                write_bytes(run.best_of_stage(metrics["stage"]), model)
            write_json(run.metrics, metrics)
        write_json(run.history, self._history)


def _scalars(metrics: Metrics, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{name}/")
        elif isinstance(value, float):
            yield f"{prefix}{name}", value

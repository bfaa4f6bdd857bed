"""Validates during training, for Orbit's Controller, and saves the last and the best model."""

from collections.abc import Iterator

import orbit
import tensorflow as tf

from keras_advrobust.distributed import is_chief
from keras_advrobust.interfaces import Metrics, Task
from keras_advrobust.layers.precision import precision
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.training.history import History, get_score
from keras_advrobust.training.state import TrainingState
from keras_advrobust.utils.files import write_bytes, write_json
from keras_advrobust.utils.runtime import without_tf32
from keras_advrobust.utils.terminal import log


class Validator(orbit.AbstractEvaluator):
    """Validates the EMA weights in float32. The best model is that of the latest stage."""

    def __init__(
        self,
        task: Task,
        state: TrainingState,
        run: RunFolder,
        sample: tf.data.Dataset,
        history: History,
    ) -> None:
        super().__init__()
        self._task, self._state, self._run, self._sample = task, state, run, sample
        self.history = history

    @without_tf32()
    def evaluate(self, num_steps: tf.Tensor) -> dict[str, float]:
        task, step = self._task, self._state.step
        stage = self._state.phase_at(step).name
        with self._state.average.swapped_in(), precision(task.predictor.network, "float32"):
            metrics = task.validate()
            score = get_score(metrics, task.score_path)
            is_best = self.history.add(step, stage, score, metrics.get("collapsed", False))
            if is_chief():
                self._save(metrics | {"step": step, "stage": stage}, is_best)
            task.write_summaries(self._sample.get_single_element())
        name = " ".join(task.score_path).replace("_", " ")
        remark = " (best)" if is_best and score else ""
        log.info(f"Step {step}: validation {name} {100 * score:.1f}{remark}")
        return dict(_flatten_scalars(metrics))

    def has_validated_current_step(self) -> bool:
        return any(entry["step"] == self._state.step for entry in self.history)

    def warn_if_model_is_poor(self) -> None:
        history = self.history
        best = history.best_of_all_stages()
        if not best["score"] or best["collapsed"]:
            log.warning(
                "The model has learnt nothing. If the loss in TensorBoard rose, lower "
                "`learning_rate`. If it was still falling, train for longer."
            )
        elif best["stage"] != history[-1]["stage"]:
            log.warning(
                f"The saved model is the {history[-1]['stage']} stage's best, but {best['stage']} "
                f"training had scored higher: {100 * best['score']:.1f} at step {best['step']}. "
                f"To use that model, copy {self._run.best_of_stage(best['stage'])} "
                "over model.keras."
            )

    def _save(self, metrics: Metrics, is_best: bool) -> None:
        """Writes the history last, so that a run killed before then repeats this validation."""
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
        write_json(run.history, self.history)


def _flatten_scalars(metrics: Metrics, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _flatten_scalars(value, f"{prefix}{name}/")
        elif isinstance(value, float):
            yield f"{prefix}{name}", value

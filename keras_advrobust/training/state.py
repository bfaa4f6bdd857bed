"""Everything that a training step changes, and its checkpoints."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.runtime import compile_for
from keras_advrobust.terminal import log
from keras_advrobust.training.weight_average import WeightAverage


class Phase(NamedTuple):
    """A `Stage` made ready to run."""

    name: str
    model: keras.Model
    optimizer: keras.Optimizer
    steps: int


class TrainingState:
    """The phases of a run, which train one network in turn, and the average of their weights."""

    def __init__(self, phases: Sequence[Phase], average_decay: float = 0.9998) -> None:
        for phase in phases:
            phase.model.compile(phase.optimizer)
            phase.optimizer.build(phase.model.trainable_weights)
        self.phases = phases
        self.phase_ends = list(itertools.accumulate(phase.steps for phase in phases))
        self.weights = _distinct(phase.model.weights for phase in phases)
        self.average = WeightAverage(self.weights, average_decay)
        self.step = self.average.updates
        self._step_functions = {
            phase.name: compile_for(phase.model, functools.partial(self._take_step, phase.model))
            for phase in phases
        }
        variables = _distinct(phase.model.variables + phase.optimizer.variables for phase in phases)
        self._checkpoint = tf.train.Checkpoint(
            variables=[variable.value for variable in variables],
            average=self.average.average,
            step=self.step,
        )

    def phase_at(self, step: int) -> Phase:
        """The phase that takes the step of this number, counted from 1."""
        return self.phases[min(bisect.bisect_left(self.phase_ends, step), len(self.phases) - 1)]

    def next_phase(self) -> Phase:
        return self.phase_at(int(self.step) + 1)

    def take_step(self, batch: Any) -> dict[str, tf.Tensor]:
        return self._step_functions[self.next_phase().name](batch)

    def save(self, folder: Path) -> None:
        """Adds a checkpoint. The earlier one stays the latest until this one is whole."""
        self._manager(folder).save(int(self.step))

    def restore(self, folder: Path) -> None:
        for path in reversed(self._manager(folder).checkpoints):
            try:
                self._checkpoint.restore(path).assert_consumed()
                return
            except (tf.errors.OpError, AssertionError, ValueError, RuntimeError, IndexError):
                log.warning(f"The checkpoint {path} is damaged.")
        raise UserError(
            f"No checkpoint in {folder} can be read. To go on from the run's best model, "
            f"set INIT_FROM='{folder.parent}' and choose a new --model_dir."
        )

    def _manager(self, folder: Path) -> tf.train.CheckpointManager:
        return tf.train.CheckpointManager(self._checkpoint, folder, max_to_keep=2)

    def _take_step(self, model: keras.Model, batch: Any) -> dict[str, tf.Tensor]:
        logs = model.train_step(batch)
        self.average.update()
        return logs


def _distinct(groups: Iterable[Iterable[keras.Variable]]) -> list[keras.Variable]:
    return list({id(variable): variable for group in groups for variable in group}.values())

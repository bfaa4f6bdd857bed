"""The models, optimizers and EMA of a run, and their checkpoints."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer

from keras_advrobust.errors import UserError
from keras_advrobust.step import TrainingStep
from keras_advrobust.training.ema import WeightAverage
from keras_advrobust.training.execution import Execution
from keras_advrobust.utils.files import AnyPath
from keras_advrobust.utils.runtime import compile_function
from keras_advrobust.utils.terminal import log

# These do not mean that a checkpoint is damaged, so an older one must not be used instead.
_TRANSIENT_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.ResourceExhaustedError,
    tf.errors.PermissionDeniedError,
)
_DAMAGE_ERRORS = tf.errors.OpError, AssertionError, ValueError, RuntimeError, IndexError


class Phase(NamedTuple):
    """A `TrainingStage` with its model and optimizer built."""

    name: str
    model: TrainingStep
    optimizer: keras.Optimizer
    steps: int


class TrainingState:
    """The phases of a run, which train one network in turn, and the EMA of their weights."""

    def __init__(
        self,
        phases: Sequence[Phase],
        average_decay: float = 0.9998,
        execution: Execution | None = None,
    ) -> None:
        for phase in phases:
            (execution or Execution()).compile(phase.model, phase.optimizer)
        self._strategy = tf.distribute.get_strategy()
        self.phases = phases
        self.phase_ends = list(itertools.accumulate(phase.steps for phase in phases))
        self.weights = _unique_variables(phase.model.weights for phase in phases)
        self.average = WeightAverage(self.weights, average_decay)
        self._step_functions = {
            name: compile_function(functools.partial(self._take_step, model), model.jit_compile)
            for name, model, *_ in phases
        }
        # Saved even without float16, so that a run can be resumed in another precision.
        self._loss_scales = tf.Variable(tf.zeros([len(phases), 2]), trainable=False)
        self._checkpoint = tf.train.Checkpoint(
            variables=[
                v.value for v in _unique_variables(phase.model.variables for phase in phases)
            ],
            optimizers=[v.value for phase in phases for v in phase.optimizer.variables],
            average=self.average.average,
            step=self.average.updates,
            loss_scales=self._loss_scales,
        )
        # Create it on every worker. If the chief alone created it on saving, it would deadlock.
        _ = self._checkpoint.save_counter

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return int(self.average.updates.numpy())

    def phase_at(self, step: int) -> Phase:
        """The phase that takes the step of this number, counted from 1."""
        return self.phases[min(bisect.bisect_left(self.phase_ends, step), len(self.phases) - 1)]

    def next_phase(self) -> Phase:
        return self.phase_at(self.step + 1)

    def take_step(self, batch: Any) -> dict[str, tf.Tensor]:
        return self._step_functions[self.next_phase().name](batch)

    def save(self, folder: AnyPath) -> None:
        """Adds a checkpoint. The earlier one stays the latest until this one is complete."""
        scales = [
            (o.dynamic_scale.numpy(), o.step_counter.numpy()) if o else (0, 0)
            for o in self._loss_scalers()
        ]
        self._loss_scales.assign(np.array(scales, np.float32))
        try:
            self._manager(folder).save(self.step)
        except tf.errors.OpError as error:
            reason = error.message.rpartition("; ")[2].partition(" [")[0]
            raise UserError(
                f"Cannot write a checkpoint in {folder}: {reason}. "
                "Any earlier one is kept: make room, and run the same command again."
            ) from error

    def restore(self, folder: AnyPath) -> None:
        """Loads the latest checkpoint that is not damaged."""
        for path in reversed(self._manager(folder).checkpoints):
            try:
                self._checkpoint.restore(path).assert_consumed()
                self._restore_loss_scales()
                return
            except _TRANSIENT_ERRORS as error:
                raise UserError(f"Cannot read {path} now: {error.message}") from error
            except _DAMAGE_ERRORS as error:
                if "incompatible tensor with shape" in str(error):
                    raise UserError(
                        f"{path} does not fit this run. Its method keeps a value for each training "
                        "sample, so their number must not change. To go on from the best model, "
                        f"set `init_from='{folder.parent}'` and choose a new `model_dir`."
                    ) from error
                log.warning(f"The checkpoint {path} is damaged.")
        raise UserError(
            f"No checkpoint in {folder} can be read. To go on from the run's best model, "
            f"set `init_from='{folder.parent}'` and choose a new `model_dir`."
        )

    def _loss_scalers(self) -> list[LossScaleOptimizer | None]:
        optimizers = [phase.model.optimizer for phase in self.phases]
        return [each if isinstance(each, LossScaleOptimizer) else None for each in optimizers]

    def _restore_loss_scales(self) -> None:
        for scaler, (scale, count) in zip(
            self._loss_scalers(), self._loss_scales.numpy(), strict=True
        ):
            if scaler and scale:
                scaler.dynamic_scale.assign(scale)
                scaler.step_counter.assign(int(count))

    def _manager(self, folder: AnyPath) -> tf.train.CheckpointManager:
        return tf.train.CheckpointManager(self._checkpoint, str(folder), max_to_keep=2)

    def _take_step(self, model: TrainingStep, batch: Any) -> dict[str, tf.Tensor]:
        def on_replica(batch: Any) -> dict[str, tf.Tensor]:
            logs = model.train_step(batch)
            self.average.update()
            return logs

        if not tf.distribute.has_strategy():
            return on_replica(batch)
        logs = self._strategy.run(on_replica, (batch,))
        return self._strategy.experimental_local_results(logs)[0]  # all replicas log the same


def _unique_variables(groups: Iterable[Iterable[keras.Variable]]) -> list[keras.Variable]:
    return list({id(variable): variable for group in groups for variable in group}.values())

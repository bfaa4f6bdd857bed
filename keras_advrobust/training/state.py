"""Everything that a training step changes, and its checkpoints."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.runtime import compile_for
from keras_advrobust.training.weight_average import WeightAverage


class TrainingState:
    """A model with its optimizer and weight average. `take_step(batch)` advances all three."""

    def __init__(
        self, model: keras.Model, optimizer: keras.Optimizer, average_decay: float = 0.9998
    ) -> None:
        model.compile(optimizer)
        optimizer.build(model.trainable_weights)
        self.model = model
        self.average = WeightAverage(model.weights, average_decay)
        self.step = self.average.updates
        self.take_step = compile_for(model, self._take_step)
        self._checkpoint = tf.train.Checkpoint(
            model=[variable.value for variable in model.variables],
            optimizer=[variable.value for variable in optimizer.variables],
            average=self.average.average,
            step=self.step,
        )

    def save(self, folder: Path) -> None:
        """Adds a checkpoint. The earlier one stays the latest until this one is whole."""
        manager = tf.train.CheckpointManager(self._checkpoint, folder, max_to_keep=2)
        manager.save(int(self.step))

    def restore(self, folder: Path) -> None:
        try:
            self._checkpoint.restore(tf.train.latest_checkpoint(folder)).assert_consumed()
        except (tf.errors.OpError, AssertionError, ValueError, RuntimeError) as error:
            raise UserError(
                f"The latest checkpoint in {folder} is damaged. To go on from the run's best "
                f"model, set INIT_FROM='{folder.parent}' and choose a new --model_dir."
            ) from error

    def _take_step(self, batch: Any) -> dict[str, tf.Tensor]:
        logs = self.model.train_step(batch)
        self.average.update()
        return logs

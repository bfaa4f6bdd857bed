"""All that the training loop and the commands know of a task."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import keras
import tensorflow as tf
from PIL import Image

from keras_advrobust.exam import Conventions, Exam, ExamData, Metrics
from keras_advrobust.step import TrainingStep

InputContext = tf.distribute.InputContext


@dataclasses.dataclass
class Prediction:
    """The answer for one input."""

    record: dict[str, Any]  # goes to predictions.json
    draw: Callable[[], Image.Image]  # the input, annotated with the answer


@dataclasses.dataclass(frozen=True)
class Stage:
    """A part of a run, with an optimizer and a learning-rate schedule of its own."""

    name: str
    make_model: Callable[[int], TrainingStep]  # given the stage's steps
    share: float = 1.0  # of the run's steps
    rate_factor: float = 1.0


class Predictor(Protocol):
    """A trained network with its classes, preprocessing and postprocessing."""

    network: keras.Model
    trained_on: set[str]  # see `input_keys`

    def metadata(self) -> dict[str, Any]:
        """What must be stored beside the network to rebuild this object, as JSON values."""

    def conventions(self) -> Conventions: ...

    def open_exam(self, data: ExamData) -> Exam: ...

    def find_inputs(self, path: Path) -> list[Path]:
        """Lists what `predict_file` can read at or under `path`."""

    def predict_file(self, path: Path) -> Prediction: ...

    def signatures(self) -> Mapping[str, tuple[Callable[..., Any], tf.TensorSpec]]:
        """The serving functions and their inputs, with the default signature first."""


class Task(Protocol):
    """A model to train together with its data."""

    stages: Sequence[Stage]
    predictor: Predictor  # holds the network that the stages train
    backbone_variables: Sequence[keras.Variable]  # may train at a lower rate
    training_size: int
    score_path: Sequence[str]  # where `validate` puts the figure that selects the best weights

    def batches(
        self, batch_size: int, seed: int, first_step: int, context: InputContext | None = None
    ) -> tf.data.Dataset:
        """The endless training batches from `first_step` on: whole, or this worker's replicas'."""

    def validate(self) -> Metrics:
        """Scores the current weights on the validation set, and calibrates `predictor`."""

    def write_summaries(self, batch: Any) -> None:
        """Writes pictures and diagnostics to the default TensorBoard writer."""

    def naming_unreadable_inputs(self) -> contextlib.AbstractContextManager[None]:
        """Turns a failure of `batches` into a UserError that names the file."""

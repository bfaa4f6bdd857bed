"""All that the training loop and the commands know of a task."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import keras
import tensorflow as tf
from PIL import Image

from keras_advrobust.exam import Conventions, Exam, ExamData, Metrics
from keras_advrobust.input_keys import Keys
from keras_advrobust.step import TrainingStep

InputContext: TypeAlias = tf.distribute.InputContext


@dataclasses.dataclass(frozen=True)
class Frame:
    """A place in a video."""

    number: int  # from 0
    seconds: float
    rate: float  # the video's frames a second
    count: int  # the video's frames, as its header estimates them


@dataclasses.dataclass
class Prediction:
    """The answer for an input, or for one frame of a video."""

    path: Path
    record: dict[str, Any]  # goes to predictions.json; for a bad file, it holds only `error`
    draw: Callable[[], Image.Image] | None = None  # the input, annotated with the answer
    frame: Frame | None = None


@dataclasses.dataclass(frozen=True)
class Signature:
    """An entry point of the SavedModel."""

    function: Callable[[tf.Tensor], dict[str, tf.Tensor]]
    spec: tf.TensorSpec
    compared: Sequence[str]  # the outputs that rounding errors can change only slightly


@dataclasses.dataclass(frozen=True)
class Stage:
    """A part of a run, with an optimizer and a learning-rate schedule of its own."""

    name: str
    make_model: Callable[[int], TrainingStep]  # given the stage's steps
    share: float = 1.0  # of the run's steps
    rate_factor: float = 1.0


@dataclasses.dataclass(frozen=True)
class TrainingInputs:
    """Each input's keys, with its labels in any form that changes when they do."""

    train: Sequence[tuple[Keys, bytes]]
    val: Sequence[tuple[Keys, bytes]]
    unreadable: Sequence[str] = ()  # names the inputs that were left out


class Predictor(Protocol):
    """A trained network with its classes, preprocessing and postprocessing."""

    network: keras.Model
    trained_on: set[str]  # see `input_keys`
    validated_on: set[str]

    def metadata(self) -> dict[str, Any]:
        """What must be stored beside the network to rebuild this object, as JSON values."""

    def conventions(self) -> Conventions: ...

    def open_exam(self, data: ExamData) -> Exam: ...

    def find_inputs(self, path: Path) -> list[Path]:
        """Lists what `predict_files` can read at or under `path`: at least one input."""

    def predict_files(self, paths: Sequence[Path]) -> Iterator[Prediction]:
        """The answers in order, made as they are asked for."""

    def signatures(self) -> Mapping[str, Signature]:
        """With the default signature first."""


class Task(Protocol):
    """A model to train together with its data."""

    stages: Sequence[Stage]
    predictor: Predictor  # holds the network that the stages train
    backbone_variables: Sequence[keras.Variable]  # may train at a lower rate
    early_variables: Sequence[keras.Variable]  # those of them nearest the image, likewise
    training_size: int
    score_path: Sequence[str]  # where `validate` puts the figure that selects the best weights

    def choices(self) -> dict[str, Any]:
        """What the task took from its data and a resumed run must keep, as JSON values."""

    def restore(
        self, choices: Mapping[str, Any], trained_on: Collection[str], validated_on: Collection[str]
    ) -> None:
        """Takes on a stored run's choices, which may be empty, and the splits that it had."""

    def inputs(self) -> TrainingInputs: ...

    def batches(
        self,
        batch_size: int,
        seed: int,
        first_step: int,
        context: InputContext | None = None,
        last_stage_start: int = 0,
    ) -> tf.data.Dataset:
        """The endless training batches from `first_step` on: whole, or this worker's replicas'.

        The last stage takes those from `last_stage_start` on, which a task may treat differently.
        """

    def validate(self) -> Metrics:
        """Scores the current weights on the validation set, and calibrates `predictor`.

        Metrics in which `collapsed` is true rank below all others.
        """

    def write_summaries(self, batch: Any) -> None:
        """Writes pictures and diagnostics to the default TensorBoard writer."""

    def naming_unreadable_inputs(self) -> contextlib.AbstractContextManager[None]:
        """Turns a failure of `batches` into a UserError that names the file."""

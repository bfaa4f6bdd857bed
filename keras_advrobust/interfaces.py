"""All that the training loop and the commands know of a task."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_advrobust.io.input_keys import Keys
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.video import Frame
from keras_advrobust.step import TrainingStep
from keras_advrobust.utils.terminal import Progress

Metrics = dict[str, Any]
"""The content of metrics.json: nested objects that end in fractions of 1, or in None."""


@dataclasses.dataclass(frozen=True)
class EvalSpec:
    """How a task is scored and attacked."""

    scores: Sequence[str]  # the figures that get intervals; the first is the main one
    attacks: Collection[str]
    epsilon: float  # the default budget, in 8-bit levels
    default_attacks: Sequence[str] = ()
    cheap_attack: str | None = None  # if chosen, also runs on corrupted images and other budgets
    reports_errors: bool = False  # CCE and ACE, as well as mPC
    options: Collection[str] = ()  # which of `window` and `queries` apply


@dataclasses.dataclass(frozen=True)
class EvalData:
    path: str | Path
    split: str | None = None
    images: Path | None = None
    trained_on: Collection[str] = ()  # see `input_keys`
    window: str | tuple[float, float] | None = None
    validated_on: Collection[str] = ()


@dataclasses.dataclass(frozen=True)
class Condition:
    """What is done to the images: a corruption, then an attack. `Condition()` leaves them clean."""

    corruption: str | None = None
    severity: int = 0
    attack: str | None = None
    epsilon: float = 0.0  # in 8-bit levels
    steps: int | None = None  # None is the attack's own number, here and in `queries`
    queries: int | None = None

    def seed(self, image_key: str) -> list[int]:
        """Follows the image, so that any model and any subset meet the same noise."""
        return list(f"{image_key} {self.corruption} {self.severity}".encode())

    @property
    def attack_label(self) -> str:
        """The attack as it is run, without its budget."""
        return attack_title(str(self.attack), self.steps, self.queries)

    def __str__(self) -> str:
        corruption = self.corruption and f"{self.corruption.replace('_', ' ')} {self.severity}"
        attack = self.attack and f"{self.attack_label} {self.epsilon:g}/255"
        return ", ".join(filter(None, [corruption, attack])) or "clean"


def attack_title(name: str, steps: int | None = None, queries: int | None = None) -> str:
    """`steps` and `queries` are given where they are not the attack's standard ones."""
    counts = (steps, "step", "steps"), (queries, "query", "queries")
    changes = ", ".join(f"{n} {one if n == 1 else many}" for n, one, many in counts if n)
    if name == "autoattack":  # the bare name stands for fixed settings
        return f"Non-standard AutoAttack ({changes})" if changes else "AutoAttack"
    method, dash, variant = name.replace("_", "-").partition("-")
    return method.upper() + dash + variant + (f" ({changes})" if changes else "")


@dataclasses.dataclass(frozen=True)
class EvalResult:
    figures: Metrics
    # From how often each image counts, float32 [R, images], to each of the task's scores [R].
    reweigh: Callable[[np.ndarray], Mapping[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Panel:
    """An image as the model saw it in one cell, with the model's answer."""

    title: str  # the file, and the truth about it
    pictures: Sequence[Image.Image]
    answer: str
    is_right: bool | None = None


class Evaluator(Protocol):
    @property
    def keys(self) -> Sequence[str]:
        """Each image's identity, which does not depend on the model."""

    @property
    def groups(self) -> Sequence[str]:
        """For each image, the independent unit that it belongs to, such as its patient."""

    @property
    def class_names(self) -> Sequence[str]:
        """The classes that are scored."""

    @property
    def problems(self) -> Sequence[Problem]:
        """What reading the data left out or assumed, and any leak from the model's own data."""

    def subset(self, indices: Sequence[int]) -> "Evaluator":
        """The images at the ascending `indices`."""

    def contents(self) -> Iterator[bytes]:
        """Everything about the data that a score depends on, every file's bytes included."""

    def score(self, cell: Condition, progress: Progress) -> EvalResult: ...

    def illustrate(self, cell: Condition) -> list[Panel]:
        """One panel for each image."""

    def check_masking(self, epsilon: float, attacks: Metrics, progress: Progress) -> Metrics:
        """Further entries for metrics.json on whether `attacks`' figures can be trusted."""


InputContext: TypeAlias = tf.distribute.InputContext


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
class TrainingStage:
    """A part of a run, with an optimizer and a learning-rate schedule of its own."""

    name: str
    make_model: Callable[[int], TrainingStep]  # given the stage's steps
    fraction: float = 1.0  # of the run's steps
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

    def eval_spec(self) -> EvalSpec: ...

    def make_evaluator(self, data: EvalData) -> Evaluator: ...

    def find_inputs(self, path: Path) -> list[Path]:
        """Lists what `predict_files` can read at or under `path`: at least one input."""

    def predict_files(self, paths: Sequence[Path]) -> Iterator[Prediction]:
        """The answers in order, made as they are asked for."""

    def signatures(self) -> Mapping[str, Signature]:
        """With the default signature first."""


class Task(Protocol):
    """A model to train together with its data."""

    stages: Sequence[TrainingStage]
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
        stage_starts: Sequence[int] = (0,),
    ) -> tf.data.Dataset:
        """The endless training batches from `first_step` on: whole, or this worker's replicas'.

        `stage_starts` holds each stage's first step, for a task whose input differs by stage.
        """

    def validate(self) -> Metrics:
        """Scores the current weights on the validation set, and calibrates `predictor`.

        Metrics in which `collapsed` is true rank below all others.
        """

    def write_summaries(self, batch: Any) -> None:
        """Writes pictures and diagnostics to the default TensorBoard writer."""

    def naming_unreadable_inputs(self) -> contextlib.AbstractContextManager[None]:
        """Turns a failure of `batches` into a UserError that names the file."""

"""The interfaces through which training, evaluation, prediction and the export use a task."""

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
"""The content of metrics.json: nested dicts whose leaves are fractions of 1, or None."""

InputContext: TypeAlias = tf.distribute.InputContext


@dataclasses.dataclass(frozen=True)
class EvalSpec:
    """How a task is scored, attacked and described in the report."""

    scores: Sequence[str]  # the metrics that get confidence intervals; the first is the main one
    attacks: Collection[str]
    epsilon: float  # the default, in units of 1/255
    gallery_note: str  # explains the gallery's pictures
    default_attacks: Sequence[str] = ()
    cheap_attack: str | None = None  # if chosen, also runs on corrupted images and other epsilons
    reports_errors: bool = False  # whether to report CCE and ACE as well as mPC
    options: Collection[str] = ()  # the names of the `Request.task_options` that it accepts
    # Maps a data set's name and clean metrics to a caveat on reading them, or to None.
    caveat: Callable[[str, Metrics], str | None] = lambda name, metrics: None


@dataclasses.dataclass(frozen=True)
class EvalData:
    """A data set to evaluate on."""

    path: str | Path
    split: str | None = None
    images: Path | None = None
    trained_on: Collection[str] = ()  # see `io.input_keys`
    validated_on: Collection[str] = ()
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # see `EvalSpec.options`


@dataclasses.dataclass(frozen=True)
class Condition:
    """What is done to the images: a corruption, then an attack. `Condition()` leaves them clean."""

    corruption: str | None = None
    severity: int = 0
    attack: str | None = None
    epsilon: float = 0.0  # in units of 1/255
    steps: int | None = None  # None uses the attack's default, here and in `queries`
    queries: int | None = None

    def seed(self, image_key: str) -> list[int]:
        """A seed for one image, so that it gets the same noise for any model and in any subset."""
        return list(f"{image_key} {self.corruption} {self.severity}".encode())

    @property
    def attack_label(self) -> str:
        """The attack's display name, with any non-default settings but without epsilon."""
        counts = (self.steps, "step", "steps"), (self.queries, "query", "queries")
        changes = ", ".join(f"{n} {one if n == 1 else many}" for n, one, many in counts if n)
        if self.attack == "autoattack":  # the plain name implies the published settings
            return f"Non-standard AutoAttack ({changes})" if changes else "AutoAttack"
        method, dash, variant = str(self.attack).replace("_", "-").partition("-")
        return method.upper() + dash + variant + (f" ({changes})" if changes else "")

    def __str__(self) -> str:
        corruption = self.corruption and f"{self.corruption.replace('_', ' ')} {self.severity}"
        attack = self.attack and f"{self.attack_label} {self.epsilon:g}/255"
        return ", ".join(filter(None, [corruption, attack])) or "clean"


@dataclasses.dataclass(frozen=True)
class EvalResult:
    """One model's result under one condition."""

    metrics: Metrics
    # For the bootstrap: maps image weights, float32 [R, images], to each of `EvalSpec.scores` [R].
    weighted_scores: Callable[[np.ndarray], Mapping[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class GalleryItem:
    """An image as the model saw it under one condition, with the model's prediction."""

    title: str  # the file's name, and its label if it has just one
    pictures: Sequence[Image.Image]
    prediction: str
    is_correct: bool | None = None


class Evaluator(Protocol):
    """Scores one model on one data set, under any condition."""

    @property
    def keys(self) -> Sequence[str]:
        """An id for each image, which does not depend on the model."""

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
        """An evaluator of the images at the ascending `indices`."""

    def cache_key_parts(self) -> Iterator[bytes]:
        """Everything about the data that a score depends on, including every file's bytes."""

    def score(self, condition: Condition, progress: Progress) -> EvalResult: ...

    def gallery_items(self, condition: Condition) -> list[GalleryItem]:
        """One item for each image."""

    def check_masking(self, epsilon: float, attacks: Metrics, progress: Progress) -> Metrics:
        """Entries for metrics.json on gradient masking, given each attack's metrics by name."""


@dataclasses.dataclass
class Prediction:
    """The prediction for an input file, or for one frame of a video."""

    path: Path
    record: dict[str, Any]  # goes to predictions.json; for a bad file, it holds only `error`
    draw: Callable[[], Image.Image] | None = None  # returns the input, annotated
    frame: Frame | None = None


@dataclasses.dataclass(frozen=True)
class Signature:
    """An entry point of the SavedModel."""

    function: Callable[[tf.Tensor], dict[str, tf.Tensor]]
    spec: tf.TensorSpec
    example: tf.Tensor  # an input for the server's warm-up, and for checking the export
    compared_outputs: Sequence[str]  # those that rounding errors can change only slightly


@dataclasses.dataclass(frozen=True)
class TrainingStage:
    """A part of a run, with an optimizer and a learning-rate schedule of its own."""

    name: str
    make_model: Callable[[int], TrainingStep]  # takes the stage's number of steps
    fraction: float = 1.0  # of the run's steps
    rate_factor: float = 1.0  # multiplies the learning rate


@dataclasses.dataclass(frozen=True)
class TrainingInputs:
    """Each input's keys, with its labels in any form that changes when they do."""

    train: Sequence[tuple[Keys, bytes]]
    val: Sequence[tuple[Keys, bytes]]
    unreadable: Sequence[str] = ()  # names the inputs that were left out


class Predictor(Protocol):
    """A trained network with its classes, preprocessing and postprocessing."""

    network: keras.Model
    trained_on: set[str]  # see `io.input_keys`
    validated_on: set[str]

    def metadata(self) -> dict[str, Any]:
        """What must be stored beside the network to rebuild this object, as JSON values."""

    def eval_spec(self) -> EvalSpec: ...

    def make_evaluator(self, data: EvalData) -> Evaluator: ...

    def find_inputs(self, path: Path) -> list[Path]:
        """Lists what `predict_files` can read at or under `path`: at least one input."""

    def predict_files(self, paths: Sequence[Path]) -> Iterator[Prediction]:
        """Yields the predictions in order, computing them lazily."""

    def signatures(self) -> Mapping[str, Signature]:
        """The SavedModel's signatures by name, with the default one first."""


class Task(Protocol):
    """A model to train together with its data."""

    stages: Sequence[TrainingStage]
    predictor: Predictor  # holds the network that the stages train
    backbone_variables: Sequence[keras.Variable]  # may train at a lower learning rate
    early_variables: Sequence[keras.Variable]  # those of the backbone's first layers, likewise
    training_size: int
    score_path: Sequence[str]  # the keys in `validate`'s result of the metric to maximise

    def choices(self) -> dict[str, Any]:
        """What the task took from its data and a resumed run must keep, as JSON values."""

    def restore(
        self, choices: Mapping[str, Any], trained_on: Collection[str], validated_on: Collection[str]
    ) -> None:
        """Restores a stored run's `choices`, which may be empty, and its splits."""

    def inputs(self) -> TrainingInputs: ...

    def batches(
        self,
        batch_size: int,
        seed: int,
        first_step: int,
        context: InputContext | None = None,
        stage_starts: Sequence[int] = (0,),
    ) -> tf.data.Dataset:
        """Endless batches from `first_step` on: global ones, or with `context`, this worker's.

        `stage_starts` holds each stage's first step, for a task whose input differs by stage.
        """

    def validate(self) -> Metrics:
        """Scores the current weights on the validation set, and calibrates `predictor`.

        Metrics in which `collapsed` is true rank below all others.
        """

    def write_summaries(self, batch: Any) -> None:
        """Writes pictures and diagnostics to the default TensorBoard writer."""

    def explain_read_errors(self) -> contextlib.AbstractContextManager[None]:
        """Turns a failure of `batches` into a UserError that names the file."""

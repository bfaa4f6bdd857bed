"""All that evaluation knows of a task: an exam is one model facing one test set."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

Metrics = dict[str, Any]
"""The content of metrics.json: nested objects that end in fractions of 1, or in None."""

Progress = Callable[[str, float], None]
"""Is told what is running, and the share of the work that is done."""


@dataclasses.dataclass(frozen=True)
class Conventions:
    """How a task is scored and attacked."""

    scores: Sequence[str]  # the figures that get intervals; the first is the main one
    attacks: Collection[str]
    epsilon: float  # the default budget, in 8-bit levels
    default_attacks: Sequence[str] = ()
    cheap_attack: str | None = None  # if chosen, also runs on corrupted images and other budgets
    reports_errors: bool = False  # CCE and ACE, as well as mPC
    options: Collection[str] = ()  # which of `window` and `queries` apply


@dataclasses.dataclass(frozen=True)
class ExamData:
    path: str | Path
    split: str | None = None
    images: Path | None = None
    trained_on: Collection[str] = ()  # see `input_keys`
    window: str | tuple[float, float] | None = None
    validated_on: Collection[str] = ()


@dataclasses.dataclass(frozen=True)
class Cell:
    """What is done to the images: a corruption, then an attack. `Cell()` leaves them clean."""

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
class Outcome:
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


class Exam(Protocol):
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
    def problems(self) -> Sequence[str]:
        """What reading the data left out or assumed, and any leak from the model's own data."""

    def subset(self, indices: Sequence[int]) -> "Exam":
        """The images at the ascending `indices`."""

    def contents(self) -> Iterator[bytes]:
        """Everything about the data that a score depends on, every file's bytes included."""

    def score(self, cell: Cell, progress: Progress) -> Outcome: ...

    def illustrate(self, cell: Cell) -> list[Panel]:
        """One panel for each image."""

    def audit(self, epsilon: float, attacks: Metrics, progress: Progress) -> Metrics:
        """Further entries for metrics.json on whether `attacks`' figures can be trusted."""

"""What all attacks share: the calling convention, batching, and the tally of who still stands."""

import abc
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_advrobust.attacks import losses
from keras_advrobust.attacks.classifier import Classifier
from keras_advrobust.attacks.signed_gradient import LEVEL, project
from keras_advrobust.errors import UserError
from keras_advrobust.utils.runtime import without_tf32
from keras_advrobust.utils.terminal import Progress
from keras_advrobust.utils.validation import require_count

_ROUNDING = 1e-5  # resizing can overshoot [0, 1] by this much
_SMALLEST_LIKELY_EPSILON = 0.1  # 8/255 and 16/255 are below it


def checked_images(images: ArrayLike) -> np.ndarray:
    """Returns a float32 copy, [N, H, W, C] in [0, 1]."""
    array = np.asarray(images)
    if array.ndim != 4 or not array.size:
        raise UserError(
            f"The images have shape {array.shape}. Pass at least one, as [count, height, width, "
            "channels]; a single image is image[None]."
        )
    if array.dtype.kind in "iub":
        raise UserError(
            f"The images are {array.dtype}, but attacks need floats in [0, 1]. For 8-bit images, "
            'pass images.astype("float32") / 255.'
        )
    array = array.astype(np.float32)
    low, high = array.min(), array.max()
    if np.isnan(low):
        raise UserError("The images contain NaN. Remove or repair those images.")
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        raise UserError(
            f"The images range from {low:g} to {high:g}, but attacks need [0, 1]. Divide 8-bit "
            "values by 255, and move any other scaling into the model as its first layer."
        )
    return np.clip(array, 0, 1, out=array)


def checked_labels(labels: ArrayLike, image_count: int, class_count: int) -> np.ndarray:
    """Turns class numbers [N] or [N, 1], or one-hot rows [N, classes], into int32 [N]."""
    array = np.asarray(labels)
    if array.shape == (image_count, class_count):
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise UserError("The label rows are not one-hot. Pass labels.argmax(axis=1).")
        array = array.argmax(1)
    if array.shape not in ((image_count,), (image_count, 1)):
        raise UserError(
            f"The labels have shape {array.shape}. Pass {image_count} class numbers, one per "
            f"image, or one-hot rows of shape {(image_count, class_count)}."
        )
    unknown = array[~np.isin(array, range(class_count))]
    if unknown.size:
        raise UserError(
            f"The label {unknown.tolist()[0]!r} is no class of this model. Pass class numbers "
            f"from 0 to {class_count - 1}."
        )
    return array.reshape(-1).astype(np.int32)


def check_epsilon(epsilon: float) -> None:
    if not 0 <= epsilon <= 255:
        raise UserError(f"epsilon is {epsilon}. Give it in 8-bit levels, from 0 to 255.")
    if 0 < epsilon < _SMALLEST_LIKELY_EPSILON:
        warnings.warn(
            f"epsilon counts 8-bit levels, so {epsilon:g} is almost no attack. "
            f"Did you mean epsilon={epsilon * 255:.3g}?",
            stacklevel=3,
        )


Report = Callable[[float], None]
"""Is told the share of one batch's work that is done."""


class Batch(NamedTuple):
    """Samples that the model still gets right. Every field has one row per sample."""

    images: tf.Tensor  # float32 [B, H, W, C] in [0, 1], unperturbed
    labels: tf.Tensor  # int32 [B]
    targets: tf.Tensor  # int32 [B], the wrong classes that a targeted attack aims at
    radius: tf.Tensor  # float32 [B, 1, 1, 1], on the [0, 1] scale

    def project(self, candidates: tf.Tensor) -> tf.Tensor:
        return project(candidates, self.images, self.radius)


@dataclasses.dataclass(frozen=True)
class AttackResult:
    """The outcome for N images. Those that were wrong from the start come back unchanged."""

    images: np.ndarray  # float32 [N, H, W, C]: one that fools the model, or else the nearest miss
    logits: np.ndarray  # float32 [N, classes], of `images`
    robust: np.ndarray  # bool [N]: right when clean and under every try
    notes: dict[str, Any]  # JSON values: settings, substitutions, and what each stage left

    @property
    def accuracy(self) -> float:
        return float(self.robust.mean())


@dataclasses.dataclass(frozen=True, eq=False)
class Attack(abc.ABC):
    """An L-infinity attack on one model. Keep the object: it is traced on its first call only.

    Attributes:
        model: Takes float32 [B, H, W, C] in [0, 1]. It may end in logits, softmax or one sigmoid.
        batch_size: How many images go through the model at once.
        seed: The same seed and inputs give the same result, at any batch size up to rounding.
    """

    name: ClassVar[str]

    model: keras.Model | Classifier
    _: dataclasses.KW_ONLY
    batch_size: int = 64
    seed: int = 0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                least = 0 if field.name == "seed" else 1
                require_count(field.name, getattr(self, field.name), least)

    def __call__(
        self,
        images: ArrayLike,
        labels: ArrayLike,
        *,
        epsilon: float = 8,
        progress: Progress = lambda *_: None,
    ) -> AttackResult:
        """Attacks any number of images.

        Args:
            images: Floats [N, H, W, C] in [0, 1].
            labels: The true classes, as numbers [N] or one-hot rows [N, classes].
            epsilon: The most that a value may change, in 8-bit levels: 8 is 8/255.
            progress: Is told the running round, such as "apgd_t 2/9", and its share that is done.
        """
        check_epsilon(epsilon)
        with without_tf32():
            return self._run(images, labels, epsilon, progress)

    def _run(
        self, images: ArrayLike, labels: ArrayLike, epsilon: float, progress: Progress
    ) -> AttackResult:
        tally = _Tally(self.classifier, images, labels, self.batch_size)
        class_count = tally.logits.shape[1]
        random = np.random.default_rng(self.seed)
        left = {"clean": float(tally.robust.mean())}
        for stage in self.stages:
            rounds = stage.rounds(class_count) if epsilon else []
            for number, target_rank in enumerate(rounds, 1):
                title = f"{stage.name} {number}/{len(rounds)}" if len(rounds) > 1 else stage.name
                report = functools.partial(progress, title)
                tally.play(stage, target_rank, epsilon * LEVEL, random, report)
            left[stage.name] = float(tally.robust.mean())
        notes = {
            "attack": self.name,
            "epsilon": float(epsilon),
            "settings": self.settings(),
            "model_output": self.classifier.output_kind,
            "substitutions": [
                f"{stage.name}: {change}"
                for stage in self.stages
                for change in stage.substitutions(class_count)
            ],
            "accuracy_after": left,
            "largest_perturbation": float(np.abs(tally.found - tally.images).max() / LEVEL),
        }
        return AttackResult(tally.found, tally.logits, tally.robust, notes)

    @functools.cached_property
    def classifier(self) -> Classifier:
        return Classifier.of(self.model)

    def settings(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self)]
        return {name: getattr(self, name) for name in names if name != "model"}

    @property
    @abc.abstractmethod
    def stages(self) -> "list[SingleAttack]":
        """The attacks to run in turn, each on the samples that the earlier ones left."""


class SingleAttack(Attack):
    """An attack that is one algorithm. A subclass need only define `perturb`."""

    @property
    def stages(self) -> "list[SingleAttack]":
        return [self]

    def rounds(self, class_count: int) -> list[int]:
        """One entry for each try at the standing samples: its target, by rank in the clean logits.

        Rank 1 is the likeliest wrong class. An untargeted attack ignores the value.
        """
        return [1]

    def substitutions(self, class_count: int) -> list[str]:
        """How the attack departs from its published form for want of classes."""
        return []

    @abc.abstractmethod
    def perturb(self, batch: Batch, random: np.random.Generator, report: Report) -> tf.Tensor:
        """Returns one candidate for each of `batch.images`."""


class _Tally:
    """The worst image found so far for each sample."""

    def __init__(
        self, classifier: Classifier, images: ArrayLike, labels: ArrayLike, batch_size: int
    ) -> None:
        self.images = checked_images(images)
        self.logits = classifier.predict(self.images, batch_size)
        if np.isnan(self.logits).any():
            raise UserError("The model gives NaN on clean images. Check its weights.")
        self.labels = checked_labels(labels, *self.logits.shape)
        self.found = self.images.copy()
        self.robust = self.logits.argmax(1) == self.labels
        self._classes_by_rank = np.argsort(-self.logits, axis=1, kind="stable").astype(np.int32)
        self._margins = np.full(len(self.images), -np.inf)
        self._classifier = classifier
        self._batch_size = batch_size

    def play(
        self,
        attack: SingleAttack,
        target_rank: int,
        radius: float,
        random: np.random.Generator,
        report: Report,
    ) -> None:
        """Gives `attack` one try at the standing samples, packed into full batches."""
        standing = np.flatnonzero(self.robust)
        for first in range(0, len(standing), self._batch_size):
            rows = standing[first : first + self._batch_size]
            batch = Batch(
                tf.constant(self.images[rows]),
                tf.constant(self.labels[rows]),
                tf.constant(self._classes_by_rank[rows, target_rank]),
                tf.constant(radius, tf.float32, [len(rows), 1, 1, 1]),
            )

            def report_batch(share: float, first: int = first, size: int = len(rows)) -> None:
                report((first + share * size) / len(standing))

            self._record(rows, batch, attack.perturb(batch, random, report_batch))
            report_batch(1.0)

    def _record(self, rows: np.ndarray, batch: Batch, candidates: tf.Tensor) -> None:
        # No attack is taken at its word: only an image within the budget, scored afresh, counts.
        candidates = batch.project(candidates)
        logits = self._classifier.forward(candidates)
        fooled = losses.is_fooled(logits, batch.labels).numpy()
        margins = losses.margin(logits, batch.labels).numpy()
        worse = fooled | (margins > self._margins[rows])
        self.found[rows[worse]] = candidates.numpy()[worse]
        self.logits[rows[worse]] = logits.numpy()[worse]
        self._margins[rows[worse]] = margins[worse]
        self.robust[rows[fooled]] = False


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TargetedAttack(SingleAttack):
    """Runs once for each of the `targets` likeliest wrong classes. Any wrong answer counts."""

    targets: int = 9

    def rounds(self, class_count: int) -> list[int]:
        ranks = range(1, min(self.targets, class_count - 1) + 1)
        return list(ranks) * len(super().rounds(class_count))

    def substitutions(self, class_count: int) -> list[str]:
        if class_count > self.targets:
            return []
        return [f"{class_count} classes allow {class_count - 1} of the {self.targets} targets"]

"""The base classes of the attacks, and the validation of their inputs.

`epsilon` is always in units of 1/255. `eps` is the same bound on the images' own [0, 1] scale.
"""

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
from keras_advrobust.attacks.signed_gradient import EPSILON_UNIT, project
from keras_advrobust.errors import UserError
from keras_advrobust.utils.runtime import without_tf32
from keras_advrobust.utils.terminal import Progress
from keras_advrobust.utils.validation import require_count

_RANGE_TOLERANCE = 1e-5  # resizing can overshoot [0, 1] by this much
_SMALLEST_LIKELY_EPSILON = 0.1  # a smaller one, such as 8/255, was probably divided by mistake

BatchProgress = Callable[[float], None]
"""Receives the fraction of one batch's work that is done."""


class Batch(NamedTuple):
    """Samples that the model still classifies correctly. Every field has one row per sample."""

    images: tf.Tensor  # float32 [B, H, W, C] in [0, 1], unperturbed
    labels: tf.Tensor  # int32 [B]
    targets: tf.Tensor  # int32 [B], the wrong classes that a targeted attack aims at
    eps: tf.Tensor  # float32 [B, 1, 1, 1], epsilon / 255

    def project(self, candidates: tf.Tensor) -> tf.Tensor:
        """Clips `candidates` to within `eps` of `images`, and to [0, 1]."""
        return project(candidates, self.images, self.eps)


@dataclasses.dataclass(frozen=True)
class AttackResult:
    """The result for N images. Those that were misclassified from the start come back unchanged.

    Attributes:
        images: Float32 [N, H, W, C]. The adversarial image, or else the nearest miss.
        logits: Float32 [N, classes], of `images`.
        robust: Bool [N]. Whether the image is correct when clean and after every run of the attack.
        notes: JSON values, such as the settings and the accuracy after each stage.
    """

    images: np.ndarray
    logits: np.ndarray
    robust: np.ndarray
    notes: dict[str, Any]

    @property
    def accuracy(self) -> float:
        return float(self.robust.mean())


@dataclasses.dataclass(frozen=True, eq=False)
class Attack:
    """An L-infinity attack on one classifier. Reuse the object: only its first call is traced.

    A new attack sets `name` and defines `perturb`, and its settings are dataclass fields. This
    class validates the inputs, batches the samples that are still correct, and scores the results.
    The manual's page "Extending" has an example.

    Args:
        model: Takes float32 [B, H, W, C] in [0, 1]. It may end in logits, softmax or one sigmoid.
        batch_size: How many images go through the model at once.
        seed: The same seed and inputs give the same result, at any batch size up to rounding.
    """

    name: ClassVar[str]
    restarts = 1  # a subclass makes this a setting by declaring it as a field

    model: keras.Model | Classifier
    _: dataclasses.KW_ONLY
    batch_size: int = 64
    seed: int = 0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                value, least = getattr(self, field.name), 0 if field.name == "seed" else 1
                require_count(f"{type(self).__name__}.{field.name}", value, least)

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
            epsilon: The largest change to a pixel value, in units of 1/255.
            progress: Receives the current run's name, such as "apgd_t 2/9", and the fraction done.
        """
        check_epsilon(epsilon)
        with without_tf32():
            return self._run(images, labels, epsilon, progress)

    def perturb(self, batch: Batch, rng: np.random.Generator, progress: BatchProgress) -> tf.Tensor:
        """Returns adversarial candidates, float32 [B, H, W, C], for `batch.images`.

        It runs eagerly, and takes all its random values from `rng`. Calling `progress` is optional.
        For another loss than the cross-entropy, call `input_gradient` in a `traced_method`.
        """
        raise NotImplementedError

    @functools.cached_property
    def classifier(self) -> Classifier:
        """The model in inference mode, as a function from images to logits."""
        return Classifier.wrap(self.model)

    @property
    def stages(self) -> "list[Attack]":
        """The attacks to run in turn. An ensemble overrides this instead of `perturb`."""
        return [self]

    def target_ranks(self, num_classes: int) -> list[int]:
        """Lists each run's target by its rank in the clean logits. 1 is the best wrong class."""
        return [1]

    def fallback_notes(self, num_classes: int) -> list[str]:
        """Describes how the attack differs from its paper when there are too few classes."""
        return []

    def _run(
        self, images: ArrayLike, labels: ArrayLike, epsilon: float, progress: Progress
    ) -> AttackResult:
        worst = _WorstCase(self.classifier, images, labels, self.batch_size)
        num_classes = worst.logits.shape[1]
        rng = np.random.default_rng(self.seed)
        accuracy_after = {"clean": float(worst.robust.mean())}
        for stage in self.stages:
            runs = stage.target_ranks(num_classes) * stage.restarts if epsilon else []
            for number, target_rank in enumerate(runs, 1):
                title = f"{stage.name} {number}/{len(runs)}" if len(runs) > 1 else stage.name
                run_progress = functools.partial(progress, title)
                worst.run_attack(stage, target_rank, epsilon * EPSILON_UNIT, rng, run_progress)
            accuracy_after[stage.name] = float(worst.robust.mean())
        settings = [field.name for field in dataclasses.fields(self) if field.name != "model"]
        notes = {
            "attack": self.name,
            "epsilon": float(epsilon),
            "settings": {name: getattr(self, name) for name in settings},
            "model_output": self.classifier.output_kind,
            "substitutions": [
                f"{stage.name}: {note}"
                for stage in self.stages
                for note in stage.fallback_notes(num_classes)
            ],
            "accuracy_after": accuracy_after,
            "largest_perturbation": float(
                np.abs(worst.adversarial - worst.images).max() / EPSILON_UNIT
            ),
        }
        return AttackResult(worst.adversarial, worst.logits, worst.robust, notes)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TargetedAttack(Attack):
    """Runs `perturb` once per target class, given in `batch.targets`. Any misclassification counts.

    Args:
        targets: How many of the most probable wrong classes to aim at.
    """

    targets: int = 9

    def target_ranks(self, num_classes: int) -> list[int]:
        return list(range(1, min(self.targets, num_classes - 1) + 1))

    def fallback_notes(self, num_classes: int) -> list[str]:
        if num_classes > self.targets:
            return []
        return [f"{num_classes} classes allow {num_classes - 1} of the {self.targets} targets"]


class _WorstCase:
    """Keeps the strongest adversarial image found so far for each sample."""

    def __init__(
        self, classifier: Classifier, images: ArrayLike, labels: ArrayLike, batch_size: int
    ) -> None:
        self.images = validate_images(images)
        self.logits = classifier.predict(self.images, batch_size)
        if np.isnan(self.logits).any():
            raise UserError("The model gives NaN on clean images. Check its weights.")
        self.labels = validate_labels(labels, *self.logits.shape)
        self.adversarial = self.images.copy()
        self.robust = self.logits.argmax(1) == self.labels
        self._classes_by_rank = np.argsort(-self.logits, axis=1, kind="stable").astype(np.int32)
        self._margins = np.full(len(self.images), -np.inf)
        self._classifier = classifier
        self._batch_size = batch_size

    def run_attack(
        self,
        attack: Attack,
        target_rank: int,
        eps: float,
        rng: np.random.Generator,
        progress: BatchProgress,
    ) -> None:
        """Runs `attack` once on the samples that are still correct, packed into full batches."""
        still_correct = np.flatnonzero(self.robust)
        for first in range(0, len(still_correct), self._batch_size):
            rows = still_correct[first : first + self._batch_size]
            batch = Batch(
                tf.constant(self.images[rows]),
                tf.constant(self.labels[rows]),
                tf.constant(self._classes_by_rank[rows, target_rank]),
                tf.constant(eps, tf.float32, [len(rows), 1, 1, 1]),
            )

            def batch_progress(fraction: float, first: int = first, size: int = len(rows)) -> None:
                progress((first + fraction * size) / len(still_correct))

            self._update(rows, batch, attack.perturb(batch, rng, batch_progress))
            batch_progress(1.0)

    def _update(self, rows: np.ndarray, batch: Batch, candidates: tf.Tensor) -> None:
        # Projecting and scoring again means that no attack can exceed epsilon or miscount.
        candidates = batch.project(candidates)
        logits = self._classifier.forward(candidates)
        fooled = losses.is_fooled(logits, batch.labels).numpy()
        margins = losses.margin(logits, batch.labels).numpy()
        stronger = fooled | (margins > self._margins[rows])
        self.adversarial[rows[stronger]] = candidates.numpy()[stronger]
        self.logits[rows[stronger]] = logits.numpy()[stronger]
        self._margins[rows[stronger]] = margins[stronger]
        self.robust[rows[fooled]] = False


def validate_images(images: ArrayLike) -> np.ndarray:
    """Returns a float32 copy of images [N, H, W, C] in [0, 1]."""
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
    if low < -_RANGE_TOLERANCE or high > 1 + _RANGE_TOLERANCE:
        raise UserError(
            f"The images range from {low:g} to {high:g}, but attacks need [0, 1]. Divide 8-bit "
            "values by 255, and move any other scaling into the model as its first layer."
        )
    return np.clip(array, 0, 1, out=array)


def validate_labels(labels: ArrayLike, num_images: int, num_classes: int) -> np.ndarray:
    """Turns class numbers [N] or [N, 1], or one-hot rows [N, classes], into int32 [N]."""
    array = np.asarray(labels)
    if array.shape == (num_images, num_classes):
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise UserError("The label rows are not one-hot. Pass labels.argmax(axis=1).")
        array = array.argmax(1)
    if array.shape not in ((num_images,), (num_images, 1)):
        raise UserError(
            f"The labels have shape {array.shape}. Pass {num_images} class numbers, one per "
            f"image, or one-hot rows of shape {(num_images, num_classes)}."
        )
    unknown = array[~np.isin(array, range(num_classes))]
    if unknown.size:
        raise UserError(
            f"The label {unknown.tolist()[0]!r} is not a class of this model. Pass class numbers "
            f"from 0 to {num_classes - 1}."
        )
    return array.reshape(-1).astype(np.int32)


def check_epsilon(epsilon: float) -> None:
    if not 0 <= epsilon <= 255:
        raise UserError(f"`epsilon` is {epsilon}. Give it in units of 1/255, from 0 to 255.")
    if 0 < epsilon < _SMALLEST_LIKELY_EPSILON:
        warnings.warn(
            f"epsilon is in units of 1/255, so {epsilon:g} is almost no attack. "
            f"Did you mean epsilon={epsilon * 255:.3g}?",
            stacklevel=3,
        )

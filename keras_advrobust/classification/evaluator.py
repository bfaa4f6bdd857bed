"""Scores a CT classifier on a data set: clean, corrupted and attacked."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from scipy.special import softmax

from keras_advrobust.attacks import ATTACKS, Attack, AttackResult, check_gradient_masking
from keras_advrobust.classification.data.inputs import is_volume
from keras_advrobust.classification.data.loading import OpenedInput, open_input
from keras_advrobust.classification.data.pipeline import evaluation_batches
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.data.samples import Sample, SliceSet
from keras_advrobust.classification.drawing import overlay, to_picture
from keras_advrobust.classification.inference import Inference
from keras_advrobust.classification.metrics import SCORES, classification_metrics, weighted_scores
from keras_advrobust.corruptions import corrupt
from keras_advrobust.evaluation.batching import pixel_count
from keras_advrobust.interfaces import Condition, EvalResult, EvalSpec, GalleryItem, Metrics
from keras_advrobust.io.folders import list_folder
from keras_advrobust.io.input_keys import keys_of_path
from keras_advrobust.io.problems import Problem
from keras_advrobust.utils.prefetch import batched, parallel_map
from keras_advrobust.utils.terminal import Progress

_SLICES_AT_ONCE = 512  # an attack packs those that are still correct into full batches
_SLICE_PIXELS = 512**2  # of nearly every CT scanner


def eval_spec(epsilon: float) -> EvalSpec:
    """PGD-10 alone can overstate robustness, so the default adds APGD."""
    return EvalSpec(
        SCORES,
        ATTACKS,
        epsilon,
        gallery_note="Beside each is the saliency map of its predicted class.",
        default_attacks=("pgd", "apgd"),
        cheap_attack="pgd",
        reports_errors=True,
        options=("window", "queries"),
    )


@dataclasses.dataclass(frozen=True)
class ClassificationEvaluator:
    """The `interfaces.Evaluator` of a CT classifier."""

    inference: Inference
    dataset: SliceSet
    problems: Sequence[Problem] = ()

    @functools.cached_property
    def keys(self) -> list[str]:
        keys_of = functools.cache(keys_of_path)
        return [f"{keys_of(x.path).named}:{x.slice_number}" for x in self.dataset.samples]

    @property
    def groups(self) -> list[str]:
        return self.dataset.patients

    @property
    def class_names(self) -> Sequence[str]:
        return self.dataset.class_names

    def subset(self, indices: Sequence[int]) -> "ClassificationEvaluator":
        return dataclasses.replace(self, dataset=self.dataset.subset(indices))

    def cache_key_parts(self) -> Iterator[bytes]:
        slices = self.dataset
        settings = vars(slices.preprocessing), slices.labels.tolist(), slices.studies
        yield json.dumps(settings).encode()
        for path in dict.fromkeys(sample.path for sample in slices.samples):
            files = [path / name for name in list_folder(path).files] if path.is_dir() else [path]
            yield from (file.read_bytes() for file in files if file.is_file())

    def score(self, condition: Condition, progress: Progress) -> EvalResult:
        logits, notes = self.predict_all(condition, progress)
        scores = functools.partial(weighted_scores, self.dataset.labels, logits.argmax(1))
        return EvalResult(self.metrics(logits) | ({"notes": notes} if notes else {}), scores)

    def gallery_items(self, condition: Condition) -> list[GalleryItem]:
        images, labels = next(self.batches(condition))
        if condition.attack:
            images = self._attack(condition)(images, labels, epsilon=condition.epsilon).images
        probabilities = self.inference.probabilities(images)
        predicted = probabilities.argmax(1)
        maps = self.inference.traced_saliency(images, predicted).numpy()
        return [
            GalleryItem(
                f"{_name(sample)}: {self.class_names[sample.label]}",
                [to_picture(images[row]), to_picture(overlay(images[row], maps[row]))],
                f"{self.class_names[predicted[row]]} {probabilities[row].max():.2f}",
                bool(predicted[row] == sample.label),
            )
            for row, sample in enumerate(self.dataset.samples)
        ]

    def check_masking(self, epsilon: float, attacks: Metrics, progress: Progress) -> Metrics:
        empty, notes = np.empty(0), attacks.get("autoattack", {}).get("notes")
        sample = evaluation_batches(self.dataset.fixed_subset(_SLICES_AT_ONCE), _SLICES_AT_ONCE)
        findings = check_gradient_masking(
            self.inference.classifier,
            *next(sample.as_numpy_iterator()),
            epsilon=epsilon,
            autoattack=notes and AttackResult(empty, empty, empty, notes),
            batch_size=self.inference.batch_size,
            progress=progress,
        )
        return {"masking_checks": findings}

    def predict_all(
        self, condition: Condition, progress: Progress = lambda *_: None
    ) -> tuple[np.ndarray, Metrics]:
        """Returns the logits [slices, classes], and the attack's notes if there is an attack."""
        logits, notes, done = [], [], 0.0

        def attack_progress(title: str, fraction: float) -> None:
            progress(f"({title} {fraction:.0%})", done)

        for images, labels in self.batches(condition):
            if condition.attack:
                attack = self._attack(condition)
                result = attack(images, labels, epsilon=condition.epsilon, progress=attack_progress)
                notes.append(result.notes)
            logits.append(result.logits if condition.attack else self.inference.logits(images))
            done += len(images) / len(self.dataset)
            progress("", done)
        return np.concatenate(logits), _merge_notes(notes, list(map(len, logits))) if notes else {}

    def batches(self, condition: Condition) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields images [N, H, W, 3] in [0, 1], corrupted but not attacked, and labels [N]."""
        if not condition.corruption:
            return evaluation_batches(self.dataset, _SLICES_AT_ONCE).as_numpy_iterator()
        images = _corrupted_slices(self.dataset, self.keys, condition)
        columns = (batched(column, _SLICES_AT_ONCE) for column in (images, self.dataset.labels))
        return ((np.stack(x), np.stack(y)) for x, y in zip(*columns, strict=True))

    def metrics(self, logits: np.ndarray) -> Metrics:
        slices = self.dataset
        return classification_metrics(
            slices.labels, softmax(logits, -1), slices.class_names, slices.studies, slices.patients
        )

    def _attack(self, condition: Condition) -> Attack:
        name = str(condition.attack)
        return self.inference.attack(name, steps=condition.steps, queries=condition.queries)


def _merge_notes(notes: list[Metrics], sizes: list[int]) -> Metrics:
    """Combines an attack's notes on batches of the given sizes."""
    accuracy_after = {
        stage: float(np.average([part["accuracy_after"][stage] for part in notes], weights=sizes))
        for stage in notes[0]["accuracy_after"]
    }
    largest = max(part["largest_perturbation"] for part in notes)
    return notes[0] | {"largest_perturbation": largest, "accuracy_after": accuracy_after}


def _name(sample: Sample) -> str:
    suffix = f", slice {sample.slice_number}" if is_volume(sample.path) else ""
    return sample.path.name + suffix


def _corrupted_slices(
    slices: SliceSet, keys: Sequence[str], condition: Condition
) -> Iterator[np.ndarray]:
    """Yields each slice as float32 [H, W, 3], corrupted at its original size and then resized."""
    preprocessing = slices.preprocessing

    def load(file: list[tuple[Sample, str]]) -> np.ndarray:
        samples = [sample for sample, _ in file]
        pixels = [
            corrupt(image, str(condition.corruption), condition.severity, condition.seed(key))
            for image, (_, key) in zip(_original_pixels(samples, preprocessing), file, strict=True)
        ]
        return OpenedInput(samples[0].path, Preprocessing.from_pixels, pixels).images(preprocessing)

    pairs = zip(slices.samples, keys, strict=True)
    files = [list(group) for _, group in itertools.groupby(pairs, lambda pair: pair[0].path)]
    ahead = _SLICES_AT_ONCE * len(files) // len(slices)
    loaded = parallel_map(load, files, ahead, _pixels_to_read)
    return itertools.chain.from_iterable(loaded)


def _pixels_to_read(file: list[tuple[Sample, str]]) -> int:
    """A volume is read whole, and has at least the slices up to its last one in use."""
    last, _ = file[-1]
    return max(pixel_count(last.path), last.slice_number * _SLICE_PIXELS)


class _ToEightBits(Preprocessing):
    """Returns uint8 at the original size, as the corruptions need."""

    def from_pixels(self, pixels: tf.Tensor) -> tf.Tensor:
        return pixels

    def from_intensities(self, intensities: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.round(255 * tf.clip_by_value(intensities, 0, 1)), tf.uint8)


def _original_pixels(samples: Sequence[Sample], preprocessing: Preprocessing) -> np.ndarray:
    """uint8 [samples, any height, any width, 3], for samples of one file."""
    opened = open_input(samples[0].path, preprocessing)
    by_number = dict(zip(opened.slice_numbers, opened.slices, strict=True))
    chosen = dataclasses.replace(opened, slices=[by_number[s.slice_number] for s in samples])
    eight_bits = _ToEightBits(**vars(preprocessing))
    if chosen.converter is Preprocessing.from_intensities:
        pixels = eight_bits.from_intensities(np.stack(chosen.slices)).numpy()
    else:
        pixels = chosen.images(eight_bits)
    return np.broadcast_to(pixels, (*pixels.shape[:-1], 3))

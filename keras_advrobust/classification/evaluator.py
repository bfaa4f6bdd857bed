"""CT classification, as evaluation sees it."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from scipy.special import softmax

from keras_advrobust.attacks import (
    ATTACKS,
    Attack,
    AttackResult,
    Classifier,
    check_gradient_masking,
)
from keras_advrobust.classification import inference
from keras_advrobust.classification.data.inputs import is_volume
from keras_advrobust.classification.data.loading import OpenedInput, open_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.data.samples import Sample, SliceSet
from keras_advrobust.classification.drawing import overlay, to_picture
from keras_advrobust.classification.metrics import WEIGHTED_SCORES, weighted_scores
from keras_advrobust.corruptions import corrupt
from keras_advrobust.evaluation.batching import pixels_in
from keras_advrobust.interfaces import Condition, EvalResult, EvalSpec, Metrics, Panel
from keras_advrobust.io.folders import list_folder
from keras_advrobust.io.input_keys import keys_of_path
from keras_advrobust.io.problems import Problem
from keras_advrobust.utils.prefetch import batched, parallel_map
from keras_advrobust.utils.terminal import Progress


def eval_spec(epsilon: float) -> EvalSpec:
    """PGD-10 alone can overstate robustness, so the default adds APGD."""
    return EvalSpec(
        WEIGHTED_SCORES,
        ATTACKS,
        epsilon,
        default_attacks=("pgd", "apgd"),
        cheap_attack="pgd",
        reports_errors=True,
        options=("window", "queries"),
    )


@dataclasses.dataclass(frozen=True)
class ClassificationEvaluator:
    classifier: Classifier
    saliency: Callable[[np.ndarray, np.ndarray], tf.Tensor]
    slices: SliceSet
    problems: Sequence[Problem] = ()
    # An attack holds its graphs, so cells and subsets share these.
    _attacks: dict[tuple, Attack] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def keys(self) -> list[str]:
        keys_of = functools.cache(keys_of_path)
        return [f"{keys_of(x.path).named}:{x.slice_number}" for x in self.slices.samples]

    @property
    def groups(self) -> list[str]:
        return self.slices.patients

    @property
    def class_names(self) -> Sequence[str]:
        return self.slices.class_names

    def subset(self, indices: Sequence[int]) -> "ClassificationEvaluator":
        return dataclasses.replace(self, slices=self.slices.subset(indices))

    def contents(self) -> Iterator[bytes]:
        slices = self.slices
        settings = slices.preprocessing.to_json(), slices.labels.tolist(), slices.studies
        yield json.dumps(settings).encode()
        for path in dict.fromkeys(sample.path for sample in slices.samples):
            files = [path / name for name in list_folder(path).files] if path.is_dir() else [path]
            yield from (file.read_bytes() for file in files if file.is_file())

    def score(self, cell: Condition, progress: Progress) -> EvalResult:
        share = 0.0

        def counted() -> Iterator[inference.Chunk]:
            nonlocal share
            for chunk in self.chunks(cell):
                yield chunk
                share += len(chunk[0]) / len(self.slices)
                progress("", share)

        if cell.attack:
            result = inference.attack_chunks(
                self._attack(cell),
                counted(),
                cell.epsilon,
                lambda title, part: progress(f"({title} {part:.0%})", share),
            )
            logits, notes = result.logits, {"notes": result.notes}
        else:
            logits, notes = inference.logits_of_chunks(self.classifier, counted()), {}
        reweigh = functools.partial(weighted_scores, self.slices.labels, logits.argmax(1))
        return EvalResult(inference.metrics_of(logits, self.slices) | notes, reweigh)

    def illustrate(self, cell: Condition) -> list[Panel]:
        images, labels = next(self.chunks(cell))
        if cell.attack:
            images = self._attack(cell)(images, labels, epsilon=cell.epsilon).images
        chances = softmax(inference.logits_of(self.classifier, images), -1)
        answers = chances.argmax(1)
        maps = self.saliency(images, answers).numpy()
        return [
            Panel(
                f"{_name(sample)}: {self.class_names[sample.label]}",
                [to_picture(images[row]), to_picture(overlay(images[row], maps[row]))],
                f"{self.class_names[answers[row]]} {chances[row].max():.2f}",
                bool(answers[row] == sample.label),
            )
            for row, sample in enumerate(self.slices.samples)
        ]

    def check_masking(self, epsilon: float, attacks: Metrics, progress: Progress) -> Metrics:
        nothing, notes = np.empty(0), attacks.get("autoattack", {}).get("notes")
        findings = check_gradient_masking(
            self.classifier,
            *next(inference.chunks(self.slices.fixed_subset(inference.CHUNK))),
            epsilon=epsilon,
            autoattack=notes and AttackResult(nothing, nothing, nothing, notes),
            batch_size=self._batch_size,
            progress=progress,
        )
        return {"masking_checks": findings}

    def chunks(self, cell: Condition) -> Iterator[inference.Chunk]:
        if not cell.corruption:
            return inference.chunks(self.slices)
        images = corrupted_slices(self.slices, self.keys, cell, ahead=inference.CHUNK)
        chunks = (batched(column, inference.CHUNK) for column in (images, self.slices.labels))
        return ((np.stack(x), np.stack(y)) for x, y in zip(*chunks, strict=True))

    @property
    def _batch_size(self) -> int:
        return inference.batch_size(self.slices.preprocessing.size)

    def _attack(self, cell: Condition) -> Attack:
        kind = ATTACKS[str(cell.attack)]
        known = {field.name for field in dataclasses.fields(kind)}
        options = {"steps": cell.steps, "queries": cell.queries}
        given = {name: value for name, value in options.items() if name in known and value}
        key = kind, *given.items()
        attack = kind(self.classifier, batch_size=self._batch_size, **given)
        return self._attacks.setdefault(key, attack)


def _name(sample: Sample) -> str:
    suffix = f", slice {sample.slice_number}" if is_volume(sample.path) else ""
    return sample.path.name + suffix


_SLICE_PIXELS = 512**2  # of nearly every CT scanner


def corrupted_slices(
    slices: SliceSet, keys: Sequence[str], cell: Condition, ahead: int
) -> Iterator[np.ndarray]:
    """float32 [height, width, 3] for each slice in order, with about `ahead` in the making."""
    preprocessing = slices.preprocessing

    def load(file: list[tuple[Sample, str]]) -> np.ndarray:
        samples = [sample for sample, _ in file]
        pixels = [
            corrupt(image, str(cell.corruption), cell.severity, cell.seed(key))
            for image, (_, key) in zip(_own_pixels(samples, preprocessing), file, strict=True)
        ]
        return OpenedInput(samples[0].path, Preprocessing.from_pixels, pixels).images(preprocessing)

    pairs = zip(slices.samples, keys, strict=True)
    files = [list(group) for _, group in itertools.groupby(pairs, lambda pair: pair[0].path)]
    loaded = parallel_map(load, files, ahead * len(files) // len(slices), _pixels_to_read)
    return itertools.chain.from_iterable(loaded)


def _pixels_to_read(file: list[tuple[Sample, str]]) -> int:
    """A volume is read whole, and has at least the slices up to its last one in use."""
    last, _ = file[-1]
    return max(pixels_in(last.path), last.slice_number * _SLICE_PIXELS)


class _ToEightBits(Preprocessing):
    """Gives uint8 at the image's own size."""

    def from_pixels(self, pixels: tf.Tensor) -> tf.Tensor:
        return pixels

    def from_intensities(self, intensities: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.round(255 * tf.clip_by_value(intensities, 0, 1)), tf.uint8)


def _own_pixels(samples: Sequence[Sample], preprocessing: Preprocessing) -> np.ndarray:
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

"""CT classification, as evaluation sees it."""

import dataclasses
import functools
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
from keras_advrobust.classification import scoring
from keras_advrobust.classification.corrupted import corrupted_slices
from keras_advrobust.classification.data.inputs import is_volume
from keras_advrobust.classification.data.slice_set import Sample, SliceSet
from keras_advrobust.classification.metrics import WEIGHTED_SCORES, weighted_scores
from keras_advrobust.classification.saliency import overlay, to_picture
from keras_advrobust.exam import Cell, Conventions, Metrics, Outcome, Panel, Progress
from keras_advrobust.input_keys import key_of_path
from keras_advrobust.prefetch import in_lists
from keras_advrobust.reading.folders import list_folder


def conventions(epsilon: float) -> Conventions:
    """PGD-10 alone can overstate robustness, so the default adds APGD."""
    return Conventions(
        WEIGHTED_SCORES,
        ATTACKS,
        epsilon,
        default_attacks=("pgd", "apgd"),
        cheap_attack="pgd",
        reports_errors=True,
        options=("window", "queries"),
    )


@dataclasses.dataclass(frozen=True)
class ClassificationExam:
    classifier: Classifier
    saliency: Callable[[np.ndarray, np.ndarray], tf.Tensor]
    slices: SliceSet
    problems: Sequence[str] = ()
    # An attack holds its graphs, so cells and subsets share these.
    _attacks: dict[tuple, Attack] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def keys(self) -> list[str]:
        key_of = functools.cache(key_of_path)
        return [f"{key_of(sample.path)}:{sample.slice_number}" for sample in self.slices.samples]

    @property
    def groups(self) -> list[str]:
        return self.slices.patients

    @property
    def class_names(self) -> Sequence[str]:
        return self.slices.class_names

    def subset(self, indices: Sequence[int]) -> "ClassificationExam":
        samples = [self.slices.samples[index] for index in indices]
        return dataclasses.replace(self, slices=dataclasses.replace(self.slices, samples=samples))

    def contents(self) -> Iterator[bytes]:
        slices = self.slices
        settings = slices.preprocessing.to_json(), slices.labels.tolist(), slices.studies
        yield json.dumps(settings).encode()
        for path in dict.fromkeys(sample.path for sample in slices.samples):
            files = [path / name for name in list_folder(path).files] if path.is_dir() else [path]
            yield from (file.read_bytes() for file in files if file.is_file())

    def score(self, cell: Cell, progress: Progress) -> Outcome:
        share = 0.0

        def counted() -> Iterator[scoring.Chunk]:
            nonlocal share
            for chunk in self.chunks(cell):
                yield chunk
                share += len(chunk[0]) / len(self.slices)
                progress("", share)

        if cell.attack:
            result = scoring.attack_chunks(
                self._attack(cell),
                counted(),
                cell.epsilon,
                lambda title, part: progress(f"({title} {part:.0%})", share),
            )
            logits, notes = result.logits, {"notes": result.notes}
        else:
            logits, notes = scoring.logits_of_chunks(self.classifier, counted()), {}
        reweigh = functools.partial(weighted_scores, self.slices.labels, logits.argmax(1))
        return Outcome(scoring.metrics_of(logits, self.slices) | notes, reweigh)

    def illustrate(self, cell: Cell) -> list[Panel]:
        images, labels = next(self.chunks(cell))
        if cell.attack:
            images = self._attack(cell)(images, labels, epsilon=cell.epsilon).images
        chances = softmax(scoring.logits_of(self.classifier, images), -1)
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

    def audit(self, epsilon: float, attacks: Metrics, progress: Progress) -> Metrics:
        nothing, notes = np.empty(0), attacks.get("autoattack", {}).get("notes")
        findings = check_gradient_masking(
            self.classifier,
            *next(scoring.chunks(self.slices.at_most(scoring.CHUNK))),
            epsilon=epsilon,
            autoattack=notes and AttackResult(nothing, nothing, nothing, notes),
            batch_size=self._batch_size,
            progress=progress,
        )
        return {"masking_checks": findings}

    def chunks(self, cell: Cell) -> Iterator[scoring.Chunk]:
        if not cell.corruption:
            return scoring.chunks(self.slices)
        images = corrupted_slices(self.slices, self.keys, cell, ahead=scoring.CHUNK)
        chunks = (in_lists(column, scoring.CHUNK) for column in (images, self.slices.labels))
        return ((np.stack(x), np.stack(y)) for x, y in zip(*chunks, strict=True))

    @property
    def _batch_size(self) -> int:
        return scoring.batch_size(self.slices.preprocessing.size)

    def _attack(self, cell: Cell) -> Attack:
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

"""Scores a classifier on a set of slices, clean and attacked."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from keras_advrobust.attacks import Attack, AttackResult, Classifier, Progress
from keras_advrobust.classification.data.pipeline import evaluation_batches
from keras_advrobust.classification.data.samples import SliceSet
from keras_advrobust.classification.metrics import classification_metrics
from keras_advrobust.evaluation.batching import images_per_batch
from keras_advrobust.interfaces import Metrics

BATCH = 64  # the most
_PIXELS = 64 * 224**2
CHUNK = 512  # slices in memory at once; an attack packs a chunk's survivors into full batches

Chunk = tuple[np.ndarray, np.ndarray]
"""Images [N, H, W, 3] and labels [N]."""


def batch_size(image_size: Sequence[int]) -> int:
    return images_per_batch(image_size, _PIXELS, BATCH)


def logits_of(classifier: Classifier, images: np.ndarray) -> np.ndarray:
    return classifier.predict(images, batch_size(images.shape[1:3]))


def chunks(slices: SliceSet) -> Iterator[Chunk]:
    return evaluation_batches(slices, CHUNK).as_numpy_iterator()


def logits_of_chunks(classifier: Classifier, chunks: Iterable[Chunk]) -> np.ndarray:
    return np.concatenate([logits_of(classifier, images) for images, _ in chunks])


def attack_chunks(
    attack: Attack, chunks: Iterable[Chunk], epsilon: float, progress: Progress
) -> AttackResult:
    """The attack's result over all the chunks, without the adversarial images."""
    logits, robust, notes = [], [], []
    for images, labels in chunks:
        result = attack(images, labels, epsilon=epsilon, progress=progress)
        logits.append(result.logits)
        robust.append(result.robust)
        notes.append(result.notes)
    merged = _merged_notes(notes, sizes=[len(part) for part in robust])
    return AttackResult(np.empty(0), np.concatenate(logits), np.concatenate(robust), merged)


def metrics_of(logits: np.ndarray, slices: SliceSet) -> Metrics:
    return classification_metrics(
        slices.labels, softmax(logits, -1), slices.class_names, slices.studies, slices.patients
    )


def _merged_notes(notes: list[dict[str, Any]], sizes: list[int]) -> dict[str, Any]:
    return notes[0] | {
        "largest_perturbation": max(part["largest_perturbation"] for part in notes),
        "accuracy_after": {
            stage: float(
                np.average([part["accuracy_after"][stage] for part in notes], weights=sizes)
            )
            for stage in notes[0]["accuracy_after"]
        },
    }

"""Finds the problems that show only when splits are seen together."""

import collections
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from keras_advrobust.detection.data.label_files import image_names
from keras_advrobust.detection.data.samples import DetectionSet, FileSource
from keras_advrobust.io.problems import Problem


def compare_splits(splits: Mapping[str, DetectionSet]) -> list[Problem]:
    return _absent_classes(splits) + _leaks(splits)


def copies(datasets: Sequence[DetectionSet]) -> list[list[tuple[int, int]]]:
    """The groups of images with the same bytes, each as its set's position and its own."""
    counts = collections.Counter(image.fingerprint for each in datasets for image in each.images)
    groups = collections.defaultdict(list)
    for position, dataset in enumerate(datasets):
        if suspects := [i for i, each in enumerate(dataset.images) if counts[each.fingerprint] > 1]:
            for index, encoded in dataset.source.subset(suspects).read().as_numpy_iterator():
                groups[hashlib.sha256(encoded).digest()].append((position, suspects[index]))
    return [group for group in groups.values() if len(group) > 1]


def unlisted_images(datasets: Iterable[DetectionSet]) -> list[Problem]:
    """The images that lie beside those of the sets, but belong to none of them."""
    listed = collections.defaultdict(set)
    for dataset in datasets:
        if isinstance(dataset.source, FileSource):
            for folder, name in map(os.path.split, dataset.source.paths):
                listed[folder].add(name)
        for problem in dataset.problems:  # which names those that cannot be read
            for folder, name in map(os.path.split, problem.items if problem.is_unreadable else ()):
                listed[folder].add(name)
    by_place: dict[Path, set[str]] = {}
    for folder, names in listed.items():
        by_place.setdefault(Path(folder).resolve(), set()).update(names)
    others = [
        str(place / name)
        for place, names in by_place.items()
        for name in image_names(place)
        if name not in names
    ]
    text = f"{len(others)} images beside the others are in no split's labels, and are left out"
    return [Problem(text, others)] if others else []


def _absent_classes(splits: Mapping[str, DetectionSet]) -> list[Problem]:
    """Splits are matched by class name, in any letter case."""
    everything = dict.fromkeys(name for each in splits.values() for name in each.classes.values())
    problems = []
    for split, dataset in splits.items():
        present = {name.casefold() for name, count in dataset.class_counts().items() if count}
        if absent := [name for name in everything if name.casefold() not in present]:
            effect = "scored" if split in ("val", "test") else "learnt"
            text = (
                f"The {split} split has no boxes of {len(absent)} classes, which cannot be {effect}"
            )
            problems.append(Problem(text, absent))
    return problems


def _leaks(splits: Mapping[str, DetectionSet]) -> list[Problem]:
    names, datasets = list(splits), list(splits.values())
    shared = collections.defaultdict(list)
    for group in copies(datasets):
        if len(owners := dict.fromkeys(names[position] for position, _ in group)) > 1:
            files = dict.fromkeys(
                datasets[position].images[index].name for position, index in group
            )
            shared[" and ".join(owners)].append(" = ".join(files))
    cure = "They make the scores too high. Keep each in one split."
    return [
        Problem(f"{len(files)} images are in the {owners} splits", files, cure)
        for owners, files in shared.items()
    ]

"""Holds out a validation split, and finds the problems that show only across splits."""

import collections
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from keras_advrobust.detection.data.samples import DetectionSet, FileSource
from keras_advrobust.errors import UserError
from keras_advrobust.io.images import image_names
from keras_advrobust.io.problems import Problem
from keras_advrobust.utils.terminal import log

_HELD_OUT_FRACTION = 0.15
_MAX_HELD_OUT = 5000


def hold_out(dataset: DetectionSet) -> tuple[DetectionSet, DetectionSet]:
    """Splits into training and validation by the images' keys, whatever the seed and location."""
    if len(dataset) < 2:
        raise UserError(f"{dataset.origin} has one image, too few to split. Give `val_data`.")
    order = sorted(range(len(dataset)), key=lambda index: dataset.images[index].key)
    count = min(max(1, round(_HELD_OUT_FRACTION * len(dataset))), _MAX_HELD_OUT)
    held: set[int] = set()
    groups = _group_by_photo(dataset, order)
    for group in groups:
        if len(held) + len(group) <= count:
            held.update(group)
    if not held:  # every group is too large
        held.update(sorted(groups, key=len)[0] if len(groups) > 1 else order[:count])
    log.info(f"There is no validation set, so {len(held)} images of {dataset.origin} are held out.")
    return (
        dataset.subset(sorted(set(order) - held), dataset.origin),
        dataset.subset(sorted(held), f"the held-out part of {dataset.origin}"),
    )


def check_splits(splits: Mapping[str, DetectionSet]) -> list[Problem]:
    """Finds the classes that a split lacks, and the images that are in several splits."""
    return _find_absent_classes(splits) + _find_leaks(splits)


def find_unlisted_images(datasets: Iterable[DetectionSet]) -> list[Problem]:
    """Finds images that share a folder with those of the data sets, but belong to none."""
    listed = collections.defaultdict(set)
    for dataset in datasets:
        if isinstance(dataset.source, FileSource):
            for folder, name in map(os.path.split, dataset.source.paths):
                listed[folder].add(name)
        for problem in dataset.problems:  # unreadable images are listed, though left out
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


def _find_copies(datasets: Sequence[DetectionSet]) -> list[list[tuple[int, int]]]:
    """Groups the images that have the same bytes, each as (data set index, image index)."""
    counts = collections.Counter(image.content_key for each in datasets for image in each.images)
    groups = collections.defaultdict(list)
    for position, dataset in enumerate(datasets):
        if candidates := [i for i, x in enumerate(dataset.images) if counts[x.content_key] > 1]:
            for index, encoded in dataset.source.subset(candidates).read().as_numpy_iterator():
                groups[hashlib.sha256(encoded).digest()].append((position, candidates[index]))
    return [group for group in groups.values() if len(group) > 1]


def _find_absent_classes(splits: Mapping[str, DetectionSet]) -> list[Problem]:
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


def _find_leaks(splits: Mapping[str, DetectionSet]) -> list[Problem]:
    names, datasets = list(splits), list(splits.values())
    shared = collections.defaultdict(list)
    for group in _find_copies(datasets):
        if len(owners := dict.fromkeys(names[position] for position, _ in group)) > 1:
            files = dict.fromkeys(
                datasets[position].images[index].name for position, index in group
            )
            shared[" and ".join(owners)].append(" = ".join(files))
    hint = "They make the scores too high. Keep each in one split."
    return [
        Problem(f"{len(files)} images are in the {owners} splits", files, hint)
        for owners, files in shared.items()
    ]


def _group_by_photo(dataset: DetectionSet, order: list[int]) -> list[list[int]]:
    """Groups the copies of a file, and Roboflow's augmented versions of a photo."""
    first_copy = {index: group[0][1] for group in _find_copies([dataset]) for _, index in group}
    groups = collections.defaultdict(list)
    for index in order:
        first = first_copy.get(index, index)
        photo, is_version, _ = dataset.images[first].file_name.partition(".rf.")
        groups[photo if is_version else first].append(index)
    return list(groups.values())

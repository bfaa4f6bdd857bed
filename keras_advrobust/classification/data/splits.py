"""Makes the missing splits, and finds what leaks between splits."""

import collections
import itertools
from collections.abc import Sequence

import numpy as np

from keras_advrobust.classification.data import near_duplicates
from keras_advrobust.classification.data.scans import Scan
from keras_advrobust.errors import first_few
from keras_advrobust.reading.split_names import SPLITS

# Test comes first, so that it is the same whether or not a validation set has to be made.
_SHARES = {"test": 0.2, "val": 0.1}
# Not the run's seed: all runs on a data set, and their later evaluations, share one test split.
_SEED = 0


def assign_splits(scans: Sequence[Scan], problems: list[str]) -> dict[str, list[Scan]]:
    """Takes each missing split out of the training scans. Every scan comes back with a patient."""
    splits = {
        name: with_patients([scan for scan in scans if (scan.entry.split or "train") == name])
        for name in SPLITS
    }
    total = collections.Counter(scan.entry.label for scan in splits["train"])
    made = [name for name in _SHARES if not splits[name] and splits["train"]]
    for name in made:
        wanted = {label: _SHARES[name] * count for label, count in total.items()}
        held_out = _choose_patients(splits["train"], wanted)
        splits[name] = [scan for scan in splits["train"] if scan.entry.patient in held_out]
        splits["train"] = [scan for scan in splits["train"] if scan.entry.patient not in held_out]
    if made and any(scan.entry.patient is None for scan in scans):
        problems.append(
            f"Patient ids are missing, so similar slices were kept together to make "
            f"{' and '.join(made)}. One patient's slices can still fall on both sides and raise "
            "the scores. A CSV index with a patient column prevents that."
        )
    return splits


def with_patients(scans: Sequence[Scan]) -> list[Scan]:
    """Lets each group of similar images with no patient stand in for one."""
    scans = list(scans)
    unknown = [index for index, scan in enumerate(scans) if scan.entry.patient is None]
    if unknown:
        groups = near_duplicates.group_similar(_fingerprints([scans[index] for index in unknown]))
        for index, first in zip(unknown, groups, strict=True):
            scans[index] = scans[index].updated(patient=f"like {scans[unknown[first]].entry.path}")
    return scans


def find_leaks(splits: dict[str, list[Scan]]) -> list[str]:
    """A message for each pair of splits that share patients, and each with near-duplicates."""
    leaks = []
    for earlier, later in itertools.combinations([name for name in SPLITS if splits[name]], 2):
        shared = sorted(_patients(splits[earlier]) & _patients(splits[later]))
        if shared:
            leaks.append(
                f"Leak: {len(shared)} of {len(_patients(splits[later]))} patients in {later} are "
                f"also in {earlier} ({first_few(shared)}). Keep each patient in one split."
            )
        found = near_duplicates.has_near_duplicate(
            _fingerprints(splits[later]), _fingerprints(splits[earlier])
        )
        if found.any():
            paths = [scan.entry.path for scan in splits[later] for _ in scan.slice_numbers]
            examples = list(dict.fromkeys(itertools.compress(paths, found)))
            leaks.append(
                f"Leak: {found.sum()} of {found.size} slices in {later} have a near-duplicate in "
                f"{earlier} ({first_few(examples, 2)}), so scores on {later} will be too high. "
                "Split by patient."
            )
    return leaks


def _choose_patients(scans: Sequence[Scan], wanted: dict[str, float]) -> set[str | None]:
    """Patients with about `wanted` scans of each class. Each class keeps at least one patient."""
    labels = collections.defaultdict(list)
    for scan in scans:
        labels[scan.entry.patient].append(scan.entry.label)
    by_class = collections.defaultdict(list)
    for patient, own in labels.items():
        # A patient with several classes counts towards the rarest, which is the hardest to place.
        by_class[min(own, key=wanted.__getitem__)].append(patient)
    chosen = set()
    taken: collections.Counter[str] = collections.Counter()
    for label in sorted(by_class, key=lambda label: (wanted[label], label)):
        # Unlike the newer generators, RandomState promises the same numbers in every NumPy.
        order = np.random.RandomState(_SEED).permutation(len(by_class[label]))
        for patient in (by_class[label][index] for index in order[1:]):
            comes_closer = taken[label] + labels[patient].count(label) / 2 < wanted[label]
            if comes_closer or not taken[label]:
                chosen.add(patient)
                taken.update(labels[patient])
    return chosen


def _patients(scans: Sequence[Scan]) -> set[str]:
    return {scan.entry.patient for scan in scans if scan.entry.patient}


def _fingerprints(scans: Sequence[Scan]) -> np.ndarray:
    return np.concatenate([scan.fingerprints for scan in scans])

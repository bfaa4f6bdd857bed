"""Makes the missing splits, and finds what leaks between splits."""

import collections
import dataclasses
import hashlib
import itertools
import os
from collections.abc import Collection, Sequence

import numpy as np

from keras_advrobust.classification.data import near_duplicates
from keras_advrobust.classification.data.scans import Scan
from keras_advrobust.errors import first_few
from keras_advrobust.io.input_keys import keys_of_path
from keras_advrobust.io.split_names import SPLITS

# The draws that put a patient in each split. Test's are the same whether or not val is made.
_DRAWS = {"test": (0.0, 0.2), "val": (0.2, 0.3)}
_NEED = "train", "test", "val"
_SIMILAR = "like "  # starts the name of a group of similar images


@dataclasses.dataclass(frozen=True)
class KnownSplits:
    """The keys of the inputs in a stored run's splits, whose patients stay where they were."""

    train: Collection[str] = ()
    val: Collection[str] = ()
    test: Collection[str] | None = ()  # None stands for all other inputs

    def splits_of(self, scans: Sequence[Scan]) -> list[str]:
        """Those that hold the most of a patient's scans. Only copies can be in several."""
        if not (self.train or self.val or self.test):
            return []
        keys = [keys_of_path(scan.entry.path) for scan in scans]
        counts = {name: sum(x.is_in(getattr(self, name) or ()) for x in keys) for name in SPLITS}
        if most := max(counts.values()):
            return [name for name in SPLITS if counts[name] == most]
        return ["test"] if self.test is None else []


def assign_splits(
    scans: Sequence[Scan], problems: list[str], known: KnownSplits | None = None
) -> dict[str, list[Scan]]:
    """Takes each missing split out of the training scans. Every scan comes back with a patient."""
    splits = {
        name: with_patients([scan for scan in scans if (scan.entry.split or "train") == name])
        for name in SPLITS
    }
    made = [name for name in _DRAWS if not splits[name] and splits["train"]]
    if made:
        places = _place_patients(splits["train"], made, known or KnownSplits())
        pool = splits["train"]
        for name in "train", *made:
            splits[name] = [scan for scan in pool if places[scan.entry.patient] == name]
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
            scans[index] = scans[index].updated(
                patient=f"{_SIMILAR}{scans[unknown[first]].entry.path}"
            )
    return scans


def find_leaks(splits: dict[str, list[Scan]], into: Collection[str] = SPLITS) -> list[str]:
    """A message for each pair of splits that share patients, and each with near-duplicates."""
    leaks = []
    for earlier, later in itertools.combinations([name for name in SPLITS if splits[name]], 2):
        if later not in into:
            continue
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


def _place_patients(
    scans: Sequence[Scan], made: Sequence[str], known: KnownSplits
) -> dict[str | None, str]:
    """Each patient's split, by a draw that depends on that patient alone.

    Only a class that the draws leave out of a split has a patient moved there.
    """
    patients = collections.defaultdict(list)
    for scan in scans:
        patients[scan.entry.patient].append(scan)
    places, draws = {}, {}
    for patient, own in patients.items():
        draw = _draw(own)
        name = next((x for x, (low, high) in _DRAWS.items() if low <= draw < high), "train")
        if earlier := known.splits_of(own):
            name = name if name in earlier else earlier[0]
        else:
            draws[patient] = draw  # only these patients may be moved
        places[patient] = name if name in made else "train"
    members = collections.defaultdict(set)
    for scan in scans:
        members[scan.entry.label].add(scan.entry.patient)
    for label, name in itertools.product(sorted(members), ["train", *made]):
        counts = collections.Counter(places[patient] for patient in members[label])
        if counts[name]:
            continue
        # A split may give up its only patient to one that matters more.
        spare = [
            patient
            for patient in members[label]
            if patient in draws
            and (counts[places[patient]] > 1 or _NEED.index(places[patient]) > _NEED.index(name))
        ]
        if spare:
            places[max(spare, key=lambda x: (counts[places[x]], draws[x]))] = name
    return places


def _draw(scans: Sequence[Scan]) -> float:
    """In [0, 1), and not from the run's seed: all runs on a data set share one test split."""
    entry = scans[0].entry
    identity = str(entry.patient)
    if identity == str(entry.path) or identity.startswith(_SIMILAR):  # a path can change
        identity = min(keys_of_path(scan.entry.path).content for scan in scans)
    return int.from_bytes(hashlib.sha256(os.fsencode(identity)).digest()[:4]) / 2**32


def _patients(scans: Sequence[Scan]) -> set[str]:
    return {scan.entry.patient for scan in scans if scan.entry.patient}


def _fingerprints(scans: Sequence[Scan]) -> np.ndarray:
    return np.concatenate([scan.fingerprints for scan in scans])

"""Makes the missing splits by patient, and finds the problems that show only across splits."""

import collections
import dataclasses
import hashlib
import itertools
import os
from collections.abc import Collection, Sequence

import numpy as np

from keras_advrobust.classification.data import near_duplicates
from keras_advrobust.classification.data.scans import Scan
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.input_keys import keys_of_path
from keras_advrobust.io.problems import Problem, WithProblems
from keras_advrobust.io.split_names import SPLITS, parse_split

# A patient's hash in [0, 1) selects the split. Test's range is the same whether or not val is made.
_HASH_RANGES = {"test": (0.0, 0.2), "val": (0.2, 0.3)}
_PRIORITY = "train", "test", "val"  # highest first
_GROUP_PREFIX = "like "  # of the patient id that a group of similar images gets


@dataclasses.dataclass(frozen=True)
class KnownSplits:
    """The keys of the inputs in a stored run's splits, whose patients stay where they were."""

    train: Collection[str] = ()
    val: Collection[str] = ()
    test: Collection[str] | None = ()  # None stands for all other inputs

    def splits_of(self, scans: Sequence[Scan]) -> list[str]:
        """The splits that had the most of a patient's scans. Only copies can be in several."""
        if not (self.train or self.val or self.test):
            return []
        keys = [keys_of_path(scan.entry.path) for scan in scans]
        counts = {name: sum(x.is_in(getattr(self, name) or ()) for x in keys) for name in SPLITS}
        if most := max(counts.values()):
            return [name for name in SPLITS if counts[name] == most]
        return ["test"] if self.test is None else []


def assign_splits(
    scans: Sequence[Scan], known: KnownSplits | None = None
) -> WithProblems[dict[str, list[Scan]]]:
    """Takes each missing split out of the training scans. Every returned scan has a patient."""
    splits = {
        name: fill_missing_patients([x for x in scans if (x.entry.split or "train") == name])
        for name in SPLITS
    }
    made = [name for name in _HASH_RANGES if not splits[name] and splits["train"]]
    if made:
        split = _assign_patients(splits["train"], made, known or KnownSplits())
        pool = splits["train"]
        for name in "train", *made:
            splits[name] = [scan for scan in pool if split[scan.entry.patient] == name]
    if not made or all(scan.entry.patient is not None for scan in scans):
        return splits, []
    text = "Patient ids are missing, so similar slices were kept together to make "
    hint = (
        "One patient's slices can still fall on both sides and raise the scores. "
        "A CSV index with a patient column prevents that."
    )
    return splits, [Problem(text + " and ".join(made), hint=hint)]


def check_splits(splits: dict[str, list[Scan]], class_names: Sequence[str]) -> list[Problem]:
    """Finds the leaks between splits, and the classes that a split lacks."""
    problems = find_leaks(splits)
    hint = "Add patients, or join a rare class to another with ClassificationTask.merge_classes."
    for name, scans in splits.items():
        present = {scan.entry.label for scan in scans}
        if absent := [label for label in class_names if label not in present]:
            problems.append(Problem(f"The {name} split has no {first_few(absent)}", hint=hint))
    return problems


def validate_split(split: str) -> str:
    """Returns train, val, test or all."""
    name = "all" if split.casefold() == "all" else parse_split(split)
    if name is None:
        raise UserError(f"The split {split!r} must be train, val, test or all.")
    return name


def fill_missing_patients(scans: Sequence[Scan]) -> list[Scan]:
    """Treats each group of similar images that have no patient id as one patient."""
    scans = list(scans)
    unknown = [index for index, scan in enumerate(scans) if scan.entry.patient is None]
    if unknown:
        groups = near_duplicates.group_similar(_fingerprints([scans[index] for index in unknown]))
        for index, first in zip(unknown, groups, strict=True):
            patient = f"{_GROUP_PREFIX}{scans[unknown[first]].entry.path}"
            scans[index] = scans[index].updated(patient=patient)
    return scans


def find_leaks(splits: dict[str, list[Scan]], into: Collection[str] = SPLITS) -> list[Problem]:
    """Finds the patients and near-duplicates that a split in `into` shares with an earlier one."""
    leaks = []
    for earlier, later in itertools.combinations([name for name in SPLITS if splits[name]], 2):
        if later not in into:
            continue
        shared = sorted(_patients(splits[earlier]) & _patients(splits[later]))
        if shared:
            text = (
                f"Leak: {len(shared)} of {len(_patients(splits[later]))} patients in {later} are "
                f"also in {earlier} ({first_few(shared)})"
            )
            leaks.append(Problem(text, hint="Keep each patient in one split."))
        found = near_duplicates.has_near_duplicate(
            _fingerprints(splits[later]), _fingerprints(splits[earlier])
        )
        if found.any():
            paths = [scan.entry.path for scan in splits[later] for _ in scan.slice_numbers]
            examples = list(dict.fromkeys(itertools.compress(paths, found)))
            text = (
                f"Leak: {found.sum()} of {found.size} slices in {later} have a near-duplicate in "
                f"{earlier} ({first_few(examples, 2)}), so scores on {later} will be too high"
            )
            leaks.append(Problem(text, hint="Split by patient."))
    return leaks


def _assign_patients(
    scans: Sequence[Scan], made: Sequence[str], known: KnownSplits
) -> dict[str | None, str]:
    """Each patient's split, from a hash of that patient alone.

    A patient is moved only if a split would otherwise lack a class.
    """
    patients = collections.defaultdict(list)
    for scan in scans:
        patients[scan.entry.patient].append(scan)
    split, hashes = {}, {}
    for patient, own in patients.items():
        value = _patient_hash(own)
        name = next((x for x, (low, high) in _HASH_RANGES.items() if low <= value < high), "train")
        if earlier := known.splits_of(own):
            name = name if name in earlier else earlier[0]
        else:
            hashes[patient] = value  # only these patients may be moved
        split[patient] = name if name in made else "train"
    members = collections.defaultdict(set)
    for scan in scans:
        members[scan.entry.label].add(scan.entry.patient)
    for label, name in itertools.product(sorted(members), ["train", *made]):
        counts = collections.Counter(split[patient] for patient in members[label])
        if counts[name]:
            continue
        # A split gives up its only patient of a class only to a split of higher priority.
        lower = _PRIORITY[_PRIORITY.index(name) + 1 :]
        movable = members[label] & hashes.keys()
        if spare := [x for x in movable if counts[split[x]] > 1 or split[x] in lower]:
            split[max(spare, key=lambda x: (counts[split[x]], hashes[x]))] = name
    return split


def _patient_hash(scans: Sequence[Scan]) -> float:
    """In [0, 1). It ignores the run's seed, so that all runs on a data set share a test split."""
    entry = scans[0].entry
    identity = str(entry.patient)
    if identity == str(entry.path) or identity.startswith(_GROUP_PREFIX):  # a path can change
        identity = min(keys_of_path(scan.entry.path).content for scan in scans)
    return int.from_bytes(hashlib.sha256(os.fsencode(identity)).digest()[:4]) / 2**32


def _patients(scans: Sequence[Scan]) -> set[str]:
    return {scan.entry.patient for scan in scans if scan.entry.patient}


def _fingerprints(scans: Sequence[Scan]) -> np.ndarray:
    return np.concatenate([scan.fingerprints for scan in scans])

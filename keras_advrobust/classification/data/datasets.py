"""Reads a CT data set for training, for evaluation or to describe it."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_advrobust.classification.data.class_names import match_classes, name_classes
from keras_advrobust.classification.data.formats.base import IndexEntry
from keras_advrobust.classification.data.layouts import read_index
from keras_advrobust.classification.data.loading import fit_to_images
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.data.samples import Sample, SliceSet, SliceStore
from keras_advrobust.classification.data.scans import Scan, read_scans
from keras_advrobust.classification.data.splits import (
    KnownSplits,
    assign_splits,
    find_leaks,
    with_patients,
)
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.damage import are_too_many
from keras_advrobust.io.input_keys import Keys, keys_of_path, unseen_indices
from keras_advrobust.io.split_names import SPLITS, split_named
from keras_advrobust.utils.files import AnyPath

_MOST_FORMER_TEST_SHARE = 0.3


@dataclasses.dataclass(frozen=True)
class TrainingData:
    train: SliceSet
    val: SliceSet
    test: SliceSet
    class_names: Sequence[str]
    preprocessing: Preprocessing  # the one to store, with the meaning of 16-bit values settled
    problems: Sequence[str]  # for the user: leaks, and what was left out or assumed
    unreadable: Sequence[str]  # a message for each input that was left out
    split_again: Callable[[KnownSplits], "TrainingData"]  # without reading the files again


def load_training_data(
    data: AnyPath,
    preprocessing: Preprocessing,
    *,
    val_data: AnyPath | None = None,
    images: AnyPath | None = None,
    merge_classes: Sequence[Sequence[str]] = (),
    rename_classes: Mapping[str, str] | None = None,
    known: KnownSplits | None = None,
) -> TrainingData:
    """Reads, checks and splits `data`: class folders, a CSV index or MosMed's folder.

    Args:
        val_data: Validates on this set (its own val split, if it has splits) instead.
        images: The folder from which a CSV index's paths start.
        merge_classes: Groups of labels that each become one class, as [("CT-3", "CT-4")].
        rename_classes: New names for labels, as {"1": "COVID"}. Applied before merging.
        known: A stored run's splits, which those that are made must keep.
    """
    problems: list[str] = []
    entries = read_index(data, images, rename_classes, problems)
    class_names = name_classes([entry.label for entry in entries], merge_classes, problems)
    if len(class_names) < 2:
        raise UserError(
            f"{data} has only the class {class_names[0]!r}. Training needs two or more: "
            "give the folder that holds the class folders."
        )
    if val_data:
        if any(entry.split == "val" for entry in entries):
            problems.append(f"The val split of {data} is left out, since {val_data} replaces it.")
        entries = [entry for entry in entries if entry.split != "val"]
        entries += _as_validation(read_index(val_data, images, rename_classes, problems), val_data)
    reading = _Reading(entries, class_names, preprocessing, problems)

    def split(known: KnownSplits | None) -> TrainingData:
        found = list(problems)
        splits = reading.checked_splits(found, known)
        for name in ("train", "val"):
            if not splits[name]:
                raise UserError(
                    f"{data} leaves nothing for the {name} split. Give a train split with at least "
                    "three patients in a class, or give the train and val splits yourself."
                )
        train, val, test = (reading.slice_set(splits[name]) for name in SPLITS)
        rest = reading.preprocessing, found, reading.failures, split
        return TrainingData(train, val, test, class_names, *rest)

    if known and known.test is None:
        seen = {*known.train, *known.val}
        are_new = [
            not keys_of_path(x.entry.path).is_in(seen)
            for x in reading.scans
            if x.entry.split in (None, "train")
        ]
        if sum(are_new) > _MOST_FORMER_TEST_SHARE * len(
            are_new
        ):  # so these were not just its test split
            known = dataclasses.replace(known, test=())
    return split(known)


def load_evaluation_data(
    data: AnyPath,
    preprocessing: Preprocessing,
    class_names: Sequence[str],
    *,
    split: str | None = None,
    images: AnyPath | None = None,
    rename_classes: Mapping[str, str] | None = None,
    trained_on: Collection[str] = (),
    validated_on: Collection[str] = (),
) -> tuple[SliceSet, list[str]]:
    """The slices of one split, labelled with a model's classes, and the problems found.

    `split` is train, val, test or all. One that the data does not give is made as in training.
    None means test, except for data that gives no such split and is new to the model: all of that.
    Inputs whose keys are in `trained_on` are left out, unless `split` is train or all. Leaks from
    those and from `validated_on` are among the problems.
    """
    problems: list[str] = []
    entries = read_index(data, images, rename_classes, problems)
    given = {entry.split for entry in entries}
    keys = _readable_keys(entries) if trained_on else {}
    is_own = any(each.is_in(trained_on) for each in keys.values())
    if split is None and "test" not in given:
        name = "test" if is_own else "all"  # "all" would include the slices that chose the model
    else:
        name = _checked_split(split or "test")
    chosen = [entry for entry in entries if entry.split == name] if name in given else entries
    reading = _Reading(chosen, class_names, preprocessing, problems)
    known = KnownSplits(trained_on, validated_on, None) if is_own else None
    if name in given or name == "all":
        scans = with_patients(reading.scans)
    else:
        scans = assign_splits(reading.scans, problems, known)[name]
        if not scans:
            raise UserError(f"{data} has no {name} split, and none can be made. Use --split=all.")
        problems.append(
            f"{data} gives no {name} split, so it is made as in training: {len(scans)} of "
            f"{len(entries)} inputs. --split=all takes them all."
        )
    if trained_on and not (split and name in ("train", "all")):
        if known and name in ("val", "test"):
            seen = _seen_scans(reading, entries, scans, keys, known)
            problems += find_leaks(seen | {name: scans}, into=[name])
        unseen = unseen_indices([keys[x.entry.path] for x in scans], trained_on, data, problems)
        scans = [scans[index] for index in unseen]
    return reading.slice_set(scans), problems


def summary(
    data: AnyPath, *, split: str | None = None, images: AnyPath | None = None
) -> dict[str, Any]:
    """What training would use of `split` (by default, all), in slices, and every problem found."""
    wanted = _checked_split(split or "all")
    problems: list[str] = []
    entries = read_index(data, images, None, problems)
    class_names = name_classes([entry.label for entry in entries], (), problems)
    small = Preprocessing(image_size=1)  # the slices are only counted
    reading = _Reading(entries, class_names, small, problems, tolerate_unreadable=True)
    splits = {
        name: scans
        for name, scans in reading.checked_splits(problems).items()
        if wanted in (name, "all")
    }
    return {
        **_counts(reading.slice_set([scan for scans in splits.values() for scan in scans])),
        "splits": {name: _counts(reading.slice_set(scans)) for name, scans in splits.items()},
        "problems": problems,
        "unreadable": len(reading.failures),
    }


class _Reading:
    """The scans of some entries, with what is needed to turn them into sets of slices."""

    def __init__(
        self,
        entries: Sequence[IndexEntry],
        class_names: Sequence[str],
        preprocessing: Preprocessing,
        problems: list[str],
        tolerate_unreadable: bool = False,
    ) -> None:
        classes = match_classes([entry.label for entry in entries], class_names)
        entries = [dataclasses.replace(entry, label=classes[entry.label]) for entry in entries]
        self.class_names = class_names
        self.preprocessing = fit_to_images(
            preprocessing, [entry.path for entry in entries], problems
        )
        self.store = SliceStore(preprocessing.size)
        self.scans, failures = read_scans(entries, self.preprocessing, self.store, problems)
        if failures and are_too_many(len(failures), len(entries)) and not tolerate_unreadable:
            others = f" {len(failures) - 1} more inputs fail too; check_data lists them."
            raise UserError(failures[0] + (others if len(failures) > 1 else ""))
        self.failures = failures
        problems += failures if tolerate_unreadable else [f"Left out: {x}" for x in failures]

    def checked_splits(
        self, problems: list[str], known: KnownSplits | None = None
    ) -> dict[str, list[Scan]]:
        splits = assign_splits(self.scans, problems, known)
        problems += find_leaks(splits)
        for name, scans in splits.items():
            present = {scan.entry.label for scan in scans}
            if absent := [label for label in self.class_names if label not in present]:
                problems.append(
                    f"The {name} split has no {first_few(absent)}. Add patients, or join a rare "
                    "class to another with merge_classes."
                )
        return splits

    def slice_set(self, scans: Sequence[Scan]) -> SliceSet:
        samples = [
            Sample(
                scan.entry.path,
                number,
                self.class_names.index(scan.entry.label),
                scan.entry.study,
                str(scan.entry.patient),
                key,
            )
            for scan in scans
            for number, key in zip(scan.slice_numbers, scan.store_keys, strict=True)
        ]
        return SliceSet(samples, self.class_names, self.preprocessing, self.store)


def _readable_keys(entries: Sequence[IndexEntry]) -> dict[Path, Keys]:
    keys = {}
    for entry in entries:
        with contextlib.suppress(OSError, ValueError):  # named when the inputs are read
            keys[entry.path] = keys_of_path(entry.path)
    return keys


def _seen_scans(
    reading: _Reading,
    entries: Sequence[IndexEntry],
    scored: Sequence[Scan],
    keys: Mapping[Path, Keys],
    known: KnownSplits,
) -> dict[str, list[Scan]]:
    """By split, the other scans of the data set that the model trained or validated on."""
    read = {scan.entry.path: scan for scan in reading.scans}
    others = keys.keys() - {scan.entry.path for scan in scored}
    small = dataclasses.replace(reading.preprocessing, image_size=1)  # only to be compared
    seen: dict[str, list[Scan]] = {"test": []}
    for name, recorded in ("train", known.train), ("val", known.val):
        own = [x for x in entries if x.path in others and keys[x.path].is_in(recorded)]
        unread = [entry for entry in own if entry.path not in read]
        seen[name] = [read[entry.path] for entry in own if entry.path in read]
        seen[name] += read_scans(unread, small, SliceStore(small.size), [])[0]
    return seen


def _as_validation(entries: Sequence[IndexEntry], source: AnyPath) -> list[IndexEntry]:
    chosen = [entry for entry in entries if entry.split in (None, "val")]
    if not chosen:
        raise UserError(f"{source} has splits, but no val split. Add one, or give another set.")
    return [dataclasses.replace(entry, split="val") for entry in chosen]


def _checked_split(split: str) -> str:
    name = "all" if split.casefold() == "all" else split_named(split)
    if name is None:
        raise UserError(f"The split {split!r} must be train, val, test or all.")
    return name


def _counts(slices: SliceSet) -> dict[str, Any]:
    counts = collections.Counter(slices.labels.tolist())
    return {
        "images": len(slices),
        "studies": len(set(slices.studies)),
        "classes": {name: counts[label] for label, name in enumerate(slices.class_names)},
    }

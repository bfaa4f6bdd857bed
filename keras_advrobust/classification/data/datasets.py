"""Opens a CT data set for training or evaluation."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from keras_advrobust.classification.data.class_names import make_class_names
from keras_advrobust.classification.data.formats.base import IndexEntry
from keras_advrobust.classification.data.layouts import read_index
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.data.samples import SliceSet
from keras_advrobust.classification.data.scans import Scan, ScanSet, load_scans, read_scans
from keras_advrobust.classification.data.splits import (
    KnownSplits,
    assign_splits,
    check_splits,
    fill_missing_patients,
    find_leaks,
    validate_split,
)
from keras_advrobust.errors import UserError
from keras_advrobust.io.input_keys import Keys, keys_of_path, unseen_indices
from keras_advrobust.io.problems import Problem, WithProblems
from keras_advrobust.io.split_names import SPLITS
from keras_advrobust.utils.files import AnyPath

_MAX_UNRECORDED_TEST_FRACTION = 0.3


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """The three splits of a CT data set, and what was found while reading it."""

    train: SliceSet
    val: SliceSet
    test: SliceSet
    class_names: Sequence[str]
    preprocessing: Preprocessing  # with the encoding of 16-bit images filled in
    problems: Sequence[Problem]  # leaks, and what was left out or assumed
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
    """Reads, checks and splits a CT data set.

    Args:
        data: A folder of class folders, a CSV index or MosMed's folder.
        preprocessing: How files become network input.
        val_data: A set to validate on instead. If it has splits, its val split is used.
        images: The folder from which a CSV index's paths start.
        merge_classes: Groups of labels that each become one class, as [("CT-3", "CT-4")].
        rename_classes: New names for labels, as {"1": "COVID"}. Applied before merging.
        known: A stored run's splits. Its patients stay in the splits that they had.
    """
    entries, problems = read_index(data, images, rename_classes)
    class_names, name_problems = make_class_names([x.label for x in entries], merge_classes)
    problems += name_problems
    if len(class_names) < 2:
        raise UserError(
            f"{data} has only the class {class_names[0]!r}. Training needs two or more: "
            "give the folder that holds the class folders."
        )
    if val_data:
        if any(entry.split == "val" for entry in entries):
            text = f"The val split of {data} is left out, since {val_data} replaces it"
            problems.append(Problem(text))
        val_entries, val_problems = read_index(val_data, images, rename_classes)
        entries = [x for x in entries if x.split != "val"] + _as_validation(val_entries, val_data)
        problems += val_problems
    scan_set = load_scans(entries, class_names, preprocessing)

    def split(known: KnownSplits | None) -> TrainingData:
        splits, split_problems = assign_splits(scan_set.scans, known)
        for name in ("train", "val"):
            if not splits[name]:
                raise UserError(
                    f"{data} leaves nothing for the {name} split. Give a train split with at least "
                    "three patients in a class, or give the train and val splits yourself."
                )
        found = [*problems, *scan_set.problems, *split_problems, *check_splits(splits, class_names)]
        train, val, test = (scan_set.slice_set(splits[name]) for name in SPLITS)
        rest = scan_set.preprocessing, found, scan_set.failures, split
        return TrainingData(train, val, test, class_names, *rest)

    if known and known.test is None:
        # The run did not record its test split. If it has not seen many of the inputs, they are
        # new data and not just that split.
        seen = {*known.train, *known.val}
        pool = [scan.entry.path for scan in scan_set.scans if scan.entry.split in (None, "train")]
        unseen = sum(not keys_of_path(path).is_in(seen) for path in pool)
        if unseen > _MAX_UNRECORDED_TEST_FRACTION * len(pool):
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
) -> WithProblems[SliceSet]:
    """Reads the slices of one split, and labels them with a model's classes.

    `split` is train, val, test or all. A split that the data lacks is made as in training. None
    means test, or all if the data has no test split and the model did not train on it. Inputs whose
    keys are in `trained_on` are left out, unless `split` is train or all. Leaks from those and from
    `validated_on` are among the problems.
    """
    entries, problems = read_index(data, images, rename_classes)
    given = {entry.split for entry in entries}
    keys = _readable_keys(entries) if trained_on else {}
    was_trained_on = any(each.is_in(trained_on) for each in keys.values())
    if split is None and "test" not in given:
        name = "test" if was_trained_on else "all"  # "all" would include its validation slices
    else:
        name = validate_split(split or "test")
    chosen = [entry for entry in entries if entry.split == name] if name in given else entries
    scan_set = load_scans(chosen, class_names, preprocessing)
    problems += scan_set.problems
    known = KnownSplits(trained_on, validated_on, None) if was_trained_on else None
    if name in given or name == "all":
        scans = fill_missing_patients(scan_set.scans)
    else:
        splits, split_problems = assign_splits(scan_set.scans, known)
        if not (scans := splits[name]):
            raise UserError(f'{data} has no {name} split, and none can be made. Use `split="all"`.')
        size = f"{len(scans)} of {len(entries)} inputs"
        text = f"{data} gives no {name} split, so it is made as in training: {size}"
        problems += [*split_problems, Problem(text, hint='`split="all"` takes them all.')]
    if trained_on and not (split and name in ("train", "all")):
        if known and name in ("val", "test"):
            seen = _seen_scans(scan_set, entries, scans, keys, known)
            problems += find_leaks(seen | {name: scans}, into=[name])
        unseen, left_out = unseen_indices([keys[x.entry.path] for x in scans], trained_on, data)
        problems += left_out
        scans = [scans[index] for index in unseen]
    return scan_set.slice_set(scans), problems


def _readable_keys(entries: Sequence[IndexEntry]) -> dict[Path, Keys]:
    keys = {}
    for entry in entries:
        with contextlib.suppress(OSError, ValueError):  # reported when the inputs are read
            keys[entry.path] = keys_of_path(entry.path)
    return keys


def _seen_scans(
    scan_set: ScanSet,
    entries: Sequence[IndexEntry],
    scored: Sequence[Scan],
    keys: Mapping[Path, Keys],
    known: KnownSplits,
) -> dict[str, list[Scan]]:
    """By split, the other scans of the data set that the model trained or validated on."""
    read = {scan.entry.path: scan for scan in scan_set.scans}
    others = keys.keys() - {scan.entry.path for scan in scored}
    small = dataclasses.replace(scan_set.preprocessing, image_size=1)  # only thumbnails are used
    seen: dict[str, list[Scan]] = {"test": []}
    for name, recorded in ("train", known.train), ("val", known.val):
        own = [x for x in entries if x.path in others and keys[x.path].is_in(recorded)]
        unread = [entry for entry in own if entry.path not in read]
        seen[name] = [read[entry.path] for entry in own if entry.path in read]
        seen[name] += read_scans(unread, small).scans
    return seen


def _as_validation(entries: Sequence[IndexEntry], source: AnyPath) -> list[IndexEntry]:
    chosen = [entry for entry in entries if entry.split in (None, "val")]
    if not chosen:
        raise UserError(f"{source} has splits, but no val split. Add one, or give another set.")
    return [dataclasses.replace(entry, split="val") for entry in chosen]

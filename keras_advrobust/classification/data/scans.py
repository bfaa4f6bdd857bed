"""Reads every input of a data set once, to check it and to get what splitting needs."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_advrobust.classification.data import near_duplicates
from keras_advrobust.classification.data.class_names import match_classes
from keras_advrobust.classification.data.formats.base import IndexEntry
from keras_advrobust.classification.data.loading import fit_encoding, open_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.data.samples import Sample, SliceSet, SliceStore
from keras_advrobust.errors import UserError
from keras_advrobust.io.damage import too_many_unreadable
from keras_advrobust.io.problems import Problem, WithProblems
from keras_advrobust.utils.prefetch import parallel_map

_MAX_THREADS = 4  # each holds a whole volume
_READ_AHEAD = 64  # inputs, so that one slow volume does not leave the other threads idle


@dataclasses.dataclass(frozen=True)
class Scan:
    """An entry that has been read."""

    entry: IndexEntry
    slice_numbers: Sequence[int]
    store_keys: Sequence[int | None]  # None for an image that the pipeline decodes itself
    fingerprints: np.ndarray  # [slices, features], for finding near-duplicates

    def updated(self, **changes: Any) -> "Scan":
        """A copy with these fields of the entry changed."""
        return dataclasses.replace(self, entry=dataclasses.replace(self.entry, **changes))


@dataclasses.dataclass(frozen=True)
class ScanSet:
    """The readable scans of a data set, before they are split."""

    scans: list[Scan]
    preprocessing: Preprocessing
    store: SliceStore
    failures: list[str]  # an error message for each unreadable input
    problems: list[Problem]
    class_names: Sequence[str] = ()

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


def load_scans(
    entries: Sequence[IndexEntry],
    class_names: Sequence[str],
    preprocessing: Preprocessing,
    tolerate_unreadable: bool = False,
) -> ScanSet:
    """Matches labels to classes and reads the inputs, of which only a few may be unreadable."""
    classes = match_classes([entry.label for entry in entries], class_names)
    entries = [dataclasses.replace(entry, label=classes[entry.label]) for entry in entries]
    preprocessing, problems = fit_encoding(preprocessing, [entry.path for entry in entries])
    scan_set = read_scans(entries, preprocessing)
    failures = scan_set.failures
    if failures and too_many_unreadable(len(failures), len(entries)) and not tolerate_unreadable:
        others = f" {len(failures) - 1} more inputs fail too; check_data lists them."
        raise UserError(failures[0] + (others if len(failures) > 1 else ""))
    prefix = "" if tolerate_unreadable else "Left out: "
    problems += scan_set.problems + [Problem(prefix + x.removesuffix(".")) for x in failures]
    return dataclasses.replace(scan_set, problems=problems, class_names=class_names)


def read_scans(entries: Sequence[IndexEntry], preprocessing: Preprocessing) -> ScanSet:
    """Reads the inputs as they are labelled, however many of them fail."""
    # A model's size and window must not change which slices count as alike, and so the splits.
    for_thumbnails = dataclasses.replace(
        preprocessing, image_size=near_duplicates.THUMBNAIL_SIDE, window="lung"
    )
    store = SliceStore(preprocessing.size)

    def read(entry: IndexEntry) -> tuple[Scan, str | None, Sequence[Problem]] | str:
        try:
            opened = open_input(entry.path, preprocessing)
            thumbnails = opened.images(for_thumbnails).mean(axis=-1)
        except UserError as error:
            return str(error)
        keys = [None] if opened.is_encoded else list(map(store.add, opened.images(preprocessing)))
        prints = near_duplicates.fingerprints(thumbnails)
        return Scan(entry, opened.slice_numbers, keys, prints), opened.patient, opened.problems

    results = list(parallel_map(read, entries, _READ_AHEAD, max_threads=_MAX_THREADS))
    readable = [result for result in results if not isinstance(result, str)]
    failures = [result for result in results if isinstance(result, str)]
    problems = sorted((problem for *_, found in readable for problem in found), key=str)
    scans, id_problems = _fill_dicom_patients([(scan, tag) for scan, tag, _ in readable])
    return ScanSet(scans, preprocessing, store, failures, problems + id_problems)


def _fill_dicom_patients(tagged: list[tuple[Scan, str | None]]) -> WithProblems[list[Scan]]:
    """Uses the DICOM patient ids. A volume that has none counts as a patient of its own."""
    counts = collections.Counter(tag for scan, tag in tagged if tag and not scan.entry.patient)
    is_placeholder = len(counts) == 1 and counts.total() == len(tagged) > 1
    scans, problems = [], []
    if is_placeholder:
        text = f"Every scan has the DICOM patient id {next(iter(counts))!r}, so it is ignored"
        hint = "If a patient has several scans, add a patient column to a CSV index."
        problems.append(Problem(text, hint=hint))
    for scan, tag in tagged:
        patient = scan.entry.patient or (None if is_placeholder else tag)
        if list(scan.slice_numbers) != [0]:
            own_name = str(scan.entry.path)
            scan = scan.updated(patient=patient or own_name, study=own_name)
        elif patient and not scan.entry.patient:
            scan = scan.updated(patient=patient, study=patient)
        scans.append(scan)
    return scans, problems

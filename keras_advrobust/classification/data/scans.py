"""Reads every input of a data set once, to check it and to learn what splitting needs."""

import collections
import dataclasses
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from keras_advrobust.classification.data import near_duplicates
from keras_advrobust.classification.data.formats.base import IndexEntry
from keras_advrobust.classification.data.loading import open_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.data.samples import SliceStore
from keras_advrobust.errors import UserError

# Each thread holds a whole volume.
_MOST_THREADS = 4


@dataclasses.dataclass(frozen=True)
class Scan:
    """An entry that has been read."""

    entry: IndexEntry
    slice_numbers: Sequence[int]
    store_keys: Sequence[int | None]  # None for an image that the pipeline decodes itself
    fingerprints: np.ndarray  # [slices, features]

    def updated(self, **changes: Any) -> "Scan":
        """A copy with these fields of the entry changed."""
        return dataclasses.replace(self, entry=dataclasses.replace(self.entry, **changes))


def read_scans(
    entries: Sequence[IndexEntry],
    preprocessing: Preprocessing,
    store: SliceStore,
    problems: list[str],
) -> tuple[list[Scan], list[str]]:
    """The readable scans, and a message for each of the others."""
    # A model's size and window must not change which slices count as alike, and so the splits.
    for_thumbnails = dataclasses.replace(
        preprocessing, image_size=near_duplicates.THUMBNAIL_SIDE, window="lung"
    )
    remarks: list[str] = []

    def read(entry: IndexEntry) -> tuple[Scan, str | None] | str:
        try:
            opened = open_input(entry.path, preprocessing, remarks)
            thumbnails = opened.images(for_thumbnails).mean(axis=-1)
        except UserError as error:
            return str(error)
        keys = [None] if opened.is_encoded else list(map(store.add, opened.images(preprocessing)))
        prints = near_duplicates.fingerprints(thumbnails)
        return Scan(entry, opened.slice_numbers, keys, prints), opened.patient

    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        results = list(pool.map(read, entries))
    problems += sorted(remarks)
    readable = [result for result in results if not isinstance(result, str)]
    failures = [result for result in results if isinstance(result, str)]
    return _with_volume_patients(readable, problems), failures


def _with_volume_patients(tagged: list[tuple[Scan, str | None]], problems: list[str]) -> list[Scan]:
    """Fills in DICOM patient ids. Without one, a volume is a patient, and a slice is an image."""
    counts = collections.Counter(tag for scan, tag in tagged if tag and not scan.entry.patient)
    is_placeholder = len(counts) == 1 and counts.total() == len(tagged) > 1
    if is_placeholder:
        problems.append(
            f"Every scan has the DICOM patient id {next(iter(counts))!r}, so it is ignored. "
            "If a patient has several scans, add a patient column to a CSV index."
        )
    scans = []
    for scan, tag in tagged:
        patient = scan.entry.patient or (None if is_placeholder else tag)
        if list(scan.slice_numbers) != [0]:
            own_name = str(scan.entry.path)
            scan = scan.updated(patient=patient or own_name, study=own_name)
        elif patient and not scan.entry.patient:
            scan = scan.updated(patient=patient, study=patient)
        scans.append(scan)
    return scans

"""Runs every check on a CT data set, and counts and draws it, for check_data."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from keras_advrobust.classification.data.class_names import make_class_names
from keras_advrobust.classification.data.formats.base import IndexEntry
from keras_advrobust.classification.data.layouts import read_index
from keras_advrobust.classification.data.loading import load_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.data.scans import Scan, ScanSet, load_scans
from keras_advrobust.classification.data.splits import assign_splits, check_splits, validate_split
from keras_advrobust.errors import UserError
from keras_advrobust.io.problems import Problem
from keras_advrobust.utils.files import AnyPath
from keras_advrobust.utils.fonts import text_picture

_SAMPLES_PER_CLASS = 6


@dataclasses.dataclass
class Inspection:
    entries: list[IndexEntry]
    scan_set: ScanSet
    splits: dict[str, list[Scan]]
    problems: list[Problem]

    def summary(self) -> dict[str, Any]:
        """The counts of the slices that training would use, over all splits and for each."""
        return {
            **self._counts([scan for scans in self.splits.values() for scan in scans]),
            "splits": {name: self._counts(scans) for name, scans in self.splits.items()},
            "unreadable": len(self.scan_set.failures),
        }

    def samples(self) -> Iterator[tuple[str, Image.Image]]:
        """Yields a name and a labelled middle slice for a few inputs of each class."""
        size = Preprocessing().image_size
        preprocessing = dataclasses.replace(self.scan_set.preprocessing, image_size=size)
        by_label = collections.defaultdict(list)
        for index, entry in enumerate(self.entries):
            by_label[entry.label].append((index, entry.path))
        for label, inputs in by_label.items():
            for index, path in inputs[:: 1 + (len(inputs) - 1) // _SAMPLES_PER_CLASS]:
                with contextlib.suppress(UserError):  # it is among the problems
                    slices = load_input(path, preprocessing)
                    pixels = np.round(255 * slices[len(slices) // 2]).astype(np.uint8)
                    picture = Image.fromarray(pixels)
                    picture.paste(text_picture(label, 11, "yellow", "black"), (2, 2))
                    yield f"{index}-{path.stem[:100]}", picture

    def _counts(self, scans: list[Scan]) -> dict[str, Any]:
        labels = collections.Counter(scan.entry.label for scan in scans for _ in scan.slice_numbers)
        return {
            "images": labels.total(),
            "studies": len({scan.entry.study for scan in scans}),
            "classes": {name: labels[name] for name in self.scan_set.class_names},
        }


def inspect_dataset(
    data: AnyPath, split: str | None = None, images: AnyPath | None = None
) -> Inspection:
    """Reads every input and makes the missing splits. `split` limits what is counted."""
    wanted = validate_split(split or "all")
    entries, problems = read_index(data, images)
    class_names, name_problems = make_class_names(entry.label for entry in entries)
    small = Preprocessing(image_size=1)  # the slices are only counted
    scan_set = load_scans(entries, class_names, small, tolerate_unreadable=True)
    splits, split_problems = assign_splits(scan_set.scans)
    problems += [*name_problems, *scan_set.problems, *split_problems]
    problems += check_splits(splits, class_names)
    splits = {name: scans for name, scans in splits.items() if wanted in (name, "all")}
    return Inspection(entries, scan_set, splits, problems)

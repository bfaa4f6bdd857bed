"""Where one split's labels lie, before any of them is read."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.problems import Problem


@dataclasses.dataclass(frozen=True)
class SplitLabels:
    format: str
    origin: str  # for messages
    read: Callable[[], DetectionSet]
    files: Callable[
        [], Iterable[Path | str]
    ]  # the label files and lists that `read` reads or names
    is_empty: bool = False  # tools leave empty files and folders for the splits that they skip
    problems: Sequence[Problem] = ()  # of the whole set


Splits = dict[str, SplitLabels]

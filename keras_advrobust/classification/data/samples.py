"""A CT data set in memory: its labelled slices, and where their pixels are."""

import dataclasses
import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.errors import UserError
from keras_advrobust.io.input_keys import Keys, keys_of_path
from keras_advrobust.utils.subsets import subset_by_position


@dataclasses.dataclass(frozen=True)
class Sample:
    """One slice of a volume, or one image."""

    path: Path
    slice_number: int  # counted from the feet; 0 for an image
    label: int
    study: str
    patient: str  # where the data names none, a group of similar slices
    store_key: int | None  # None for an image that the pipeline decodes itself


@dataclasses.dataclass(frozen=True)
class SliceSet:
    """One split of a data set."""

    samples: Sequence[Sample]
    class_names: Sequence[str]
    preprocessing: Preprocessing
    store: "SliceStore"

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def labels(self) -> np.ndarray:
        """int32 [slices]: indices into `class_names`."""
        return np.array([sample.label for sample in self.samples], np.int32)

    @property
    def studies(self) -> list[str]:
        return [sample.study for sample in self.samples]

    @property
    def patients(self) -> list[str]:
        return [sample.patient for sample in self.samples]

    @functools.cached_property
    def inputs(self) -> list[tuple[Keys, int]]:
        """The keys and the label of each file or series that the slices come from."""
        labels = {sample.path: sample.label for sample in self.samples}
        return [(keys_of_path(path), label) for path, label in labels.items()]

    def input_keys(self) -> set[str]:
        return {keys.content for keys, _ in self.inputs}

    def subset(self, indices: Sequence[int]) -> "SliceSet":
        return dataclasses.replace(self, samples=[self.samples[index] for index in indices])

    def fixed_subset(self, count: int) -> "SliceSet":
        """Up to `count` random slices in their order, the same in every run."""
        return self.subset(subset_by_position(len(self), count))


class SliceStore:
    """Keeps preprocessed slices on disk, so that a volume is decompressed only once.

    The file has no name, so nothing is left behind even if the process is killed.
    """

    def __init__(self, size: tuple[int, int]) -> None:
        self._size = size
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._extents: list[tuple[int, int]] = []
        self._lock = threading.Lock()

    def add(self, image: np.ndarray) -> int:
        """Stores float32 [height, width, 3] and returns its key."""
        is_grey = (image == image[..., :1]).all()
        data = (image[..., :1] if is_grey else image).tobytes()
        with self._lock:
            self._extents.append((len(data), self._file.tell()))
            try:
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                raise UserError(
                    f"Slices cannot be written to {tempfile.gettempdir()} ({error.strerror}). "
                    "Point TMPDIR at a larger disk, or lower Preprocessing.max_slices."
                ) from error
            return len(self._extents) - 1

    def read(self, key: int) -> np.ndarray:
        """float32 [height, width, 3]."""
        values = np.frombuffer(os.pread(self._file.fileno(), *self._extents[key]), np.float32)
        return np.broadcast_to(values.reshape(*self._size, -1), (*self._size, 3)).copy()

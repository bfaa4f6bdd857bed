"""Keeps preprocessed slices on disk, so that a volume is decompressed only once."""

import os
import tempfile
import threading
import weakref

import numpy as np

from keras_advrobust.errors import UserError


class SliceStore:
    """A temporary file with no name, which leaves nothing behind even if the process is killed."""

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

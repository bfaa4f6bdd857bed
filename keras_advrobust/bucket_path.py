"""Paths such as gs://bucket/run, which pathlib would spoil."""

import contextlib
import dataclasses
import posixpath
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass(frozen=True, order=True)
class BucketPath:
    """The part of `pathlib.Path`'s interface that run folders and records need, on tf.io.gfile."""

    address: str

    def __str__(self) -> str:
        return self.address

    def __fspath__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(posixpath.join(self.address, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.address)

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(posixpath.dirname(self.address))

    def resolve(self) -> "BucketPath":
        return self

    absolute = resolve

    def exists(self) -> bool:
        with gfile(self) as files:
            return files.exists(self.address)

    def is_dir(self) -> bool:
        with gfile(self) as files:
            return files.isdir(self.address)

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def glob(self, pattern: str) -> list["BucketPath"]:
        with gfile(self) as files:
            found = files.glob(str(self / pattern)) if self.is_dir() else []
        return [self / posixpath.basename(name.rstrip("/")) for name in found]

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        with gfile(self) as files:
            files.makedirs(self.address)

    def read_bytes(self) -> bytes:
        with gfile(self) as files, files.GFile(self.address, "rb") as content:
            return content.read()

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)


@contextlib.contextmanager
def gfile(path: object) -> Iterator[Any]:
    """Yields `tf.io.gfile`, and turns its errors into the OSError that a local path would give."""
    import tensorflow as tf  # not before the flags are parsed

    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        raise OSError(None, error.message.splitlines()[0], str(path)) from error

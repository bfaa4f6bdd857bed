"""Local and bucket paths, atomic writes, and scratch folders that are cleaned up after a kill."""

import contextlib
import dataclasses
import json
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

SCRATCH_PREFIX = ".partial-"
_TEMPORARY_PREFIX = "keras-advrobust-"
_LOCK = ".keras-advrobust-in-use"


@dataclasses.dataclass(frozen=True, order=True)
class BucketPath:
    """A subset of `pathlib.Path` for any address that tf.io.gfile knows, such as gs://bucket/run.

    `etils.epath` takes only four schemes, and lets most of TensorFlow's errors through.
    """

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
    import tensorflow as tf  # here, so that --help does not wait for it

    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        raise OSError(None, error.message.splitlines()[0], str(path)) from error


AnyPath = Path | BucketPath


def any_path(path: str | os.PathLike) -> AnyPath:
    text = os.fspath(path)
    if re.match(r"[a-z][a-z0-9]+://", text):
        return BucketPath(text.rstrip("/"))
    return Path(text).expanduser()  # shells leave the ~ in --flag=~/path alone


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yields a new folder in `parent` or the system's temporary folder, and then deletes it.

    The folder is locked while its process lives, so that `clear_leftovers` leaves it alone.
    """
    if parent is None:
        clear_leftovers()
    prefix = SCRATCH_PREFIX if parent else _TEMPORARY_PREFIX
    while True:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                stack.enter_context(filelock.FileLock(folder / _LOCK, thread_local=False))
            except FileNotFoundError:
                continue
            except OSError:  # some network drives have no locks, and then nothing is cleared
                (folder / _LOCK).touch()
            if (folder / _LOCK).exists():  # or another process cleared it before the lock was held
                yield folder
                return


def clear_leftovers(parent: Path | None = None) -> None:
    """Deletes the scratch folders of dead processes, in `parent` or the temporary folder."""
    name = (SCRATCH_PREFIX if parent else _TEMPORARY_PREFIX) + "?" * 8  # as mkdtemp names them
    for folder in list(Path(parent or tempfile.gettempdir()).glob(name)):
        with contextlib.suppress(OSError):  # it is locked, or it is another user's
            # In `parent`, older releases left no lock file. Elsewhere, such a folder is not ours.
            if not folder.is_symlink() and (parent or (folder / _LOCK).exists()):
                with filelock.FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)


@contextlib.contextmanager
def atomic_path(path: AnyPath) -> Iterator[Path]:
    """Yields a local scratch path, and moves it to `path` if the block succeeds.

    It may be a folder only if `path` is local.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    local_parent = path.parent if isinstance(path, Path) else None
    if local_parent:
        clear_leftovers(local_parent)
    with scratch_folder(local_parent) as scratch:
        temporary = scratch / path.name
        yield temporary
        if isinstance(path, Path):
            temporary.replace(path)
        elif path.address.startswith("gs://"):  # an object appears only once it is fully uploaded
            with gfile(path) as files:
                files.copy(temporary, str(path), overwrite=True)
        else:
            upload = str(path.parent / f"{SCRATCH_PREFIX}{scratch.name}")
            with gfile(path) as files:
                files.copy(temporary, upload)
                files.rename(upload, str(path), overwrite=True)


@contextlib.contextmanager
def local_copy(path: AnyPath) -> Iterator[Path]:
    """Yields a file as a local path, for a reader that needs one."""
    if isinstance(path, Path):
        yield path
        return
    with scratch_folder() as scratch:
        with gfile(path) as files:
            files.copy(str(path), scratch / path.name)
        yield scratch / path.name


def write_bytes(path: AnyPath, content: bytes) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: AnyPath, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))  # a file's name need not be UTF-8


def write_json(path: AnyPath, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")

"""Local and bucket paths, and outputs that appear whole or not at all."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from keras_advrobust.bucket_path import BucketPath, gfile

AnyPath = Path | BucketPath

SCRATCH_PREFIX = ".partial-"


def any_path(path: str | os.PathLike) -> AnyPath:
    text = os.fspath(path)
    if re.match(r"[a-z][a-z0-9]+://", text):
        return BucketPath(text.rstrip("/"))
    return Path(text).expanduser()  # shells leave the ~ in --flag=~/path alone


@contextlib.contextmanager
def atomic_path(path: AnyPath) -> Iterator[Path]:
    """Yields a local scratch path, and moves it to `path` if the block succeeds.

    It may be a folder only if `path` is local.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    beside = path.parent if isinstance(path, Path) else None
    with tempfile.TemporaryDirectory(dir=beside, prefix=SCRATCH_PREFIX) as scratch:
        draft = Path(scratch) / path.name
        yield draft
        if isinstance(path, Path):
            draft.replace(path)
        elif path.address.startswith("gs://"):  # an object appears only when its upload is whole
            with gfile(path) as files:
                files.copy(draft, str(path), overwrite=True)
        else:
            upload = str(path.parent / draft.parent.name)
            with gfile(path) as files:
                files.copy(draft, upload)
                files.rename(upload, str(path), overwrite=True)


@contextlib.contextmanager
def local_copy(path: AnyPath) -> Iterator[Path]:
    """Yields a file as a local path, for a reader that needs one."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        with gfile(path) as files:
            files.copy(str(path), Path(scratch) / path.name)
        yield Path(scratch) / path.name


def write_bytes(path: AnyPath, content: bytes) -> None:
    with atomic_path(path) as draft:
        draft.write_bytes(content)


def write_text(path: AnyPath, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))  # a file's name need not be UTF-8


def write_json(path: AnyPath, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")

"""Keeps a second process out of a run folder. A killed process leaves no lasting lock."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from keras_advrobust.errors import UserError
from keras_advrobust.utils.files import AnyPath, BucketPath, gfile, write_text
from keras_advrobust.utils.terminal import log

_HEARTBEAT_SECONDS = 10.0
_MISSED_HEARTBEATS = 4


@contextlib.contextmanager
def lock_folder(folder: AnyPath) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ".lock"
    with contextlib.ExitStack() as stack:
        try:
            lock = filelock.FileLock(path, timeout=0) if isinstance(path, Path) else _lease(path)
            stack.enter_context(lock)
        except TimeoutError as error:
            raise UserError(
                f"Another process is training in {folder}. Stop it, or choose another `model_dir`."
            ) from error
        yield


@contextlib.contextmanager
def _lease(path: BucketPath) -> Iterator[None]:
    """A bucket has no locks, so the holder keeps rewriting a heartbeat file that others watch."""
    if path.exists():
        log.info(f"Waiting to see whether the process that left {path} is still alive.")
        _require_unchanged(path, path.read_bytes(), _MISSED_HEARTBEATS * _HEARTBEAT_SECONDS)
    token = uuid.uuid4().hex
    write_text(path, token)
    # If two processes start at once, the one whose token was overwritten gives up.
    _require_unchanged(path, token.encode(), _HEARTBEAT_SECONDS / 5)
    released = threading.Event()

    def send_heartbeats() -> None:
        while not released.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # the next heartbeat may succeed
                write_text(path, uuid.uuid4().hex)

    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        with gfile(path) as files:
            files.remove(str(path))


def _require_unchanged(path: BucketPath, content: bytes, seconds: float) -> None:
    time.sleep(seconds)
    if path.exists() and path.read_bytes() != content:
        raise TimeoutError

"""Worker processes that compile side by side, and are each timed while all the others are paused.

A worker takes the `DeviceLock` while it needs much of the GPU's memory, and prints lines of JSON.
"""

import concurrent.futures
import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

Timings = dict[str, Any]

_PAUSE, _RESUME = "pause the others", "resume the others"


class DeviceLock:
    def __init__(self, folder: Path) -> None:
        self._file = (folder / "device.lock").open("w")

    def acquire(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def release(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)


@contextlib.contextmanager
def others_paused() -> Iterator[None]:
    """For a worker that holds the lock."""
    input(f"{_PAUSE}\n")
    try:
        yield
    finally:
        input(f"{_RESUME}\n")


def report(timings: Timings) -> None:
    print(json.dumps(timings), flush=True)


class Pool:
    """Runs modules of this package as workers, with their logs in `folder`."""

    def __init__(self, pack: Path, folder: Path, on_report: Callable[[Timings], None]) -> None:
        self._pack, self._folder, self._on_report = pack, folder, on_report
        self._running: set[subprocess.Popen] = set()
        self._mutex = threading.Lock()  # also held during a pause, so that no worker starts
        self._is_closed = False

    def run(self, jobs: Mapping[str, Sequence[Sequence[str]]], size: int, seconds: float) -> None:
        """A job is commands to run in turn. What is still running after `seconds` is killed."""
        with concurrent.futures.ThreadPoolExecutor(size) as threads:
            futures = [threads.submit(self._run_job, *job) for job in jobs.items()]
            try:
                concurrent.futures.wait(futures, seconds)
            finally:
                self._is_closed = True
                self._signal(signal.SIGKILL)
        for future in futures:
            future.result()

    def _run_job(self, name: str, commands: Sequence[Sequence[str]]) -> None:
        log = self._folder / f"{name}.log"
        for module, *arguments in commands:
            with self._mutex, log.open("w") as errors:
                if self._is_closed:
                    return
                worker = subprocess.Popen(
                    [sys.executable, "-m", f"{__package__}.{module}", *arguments],
                    cwd=self._pack,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    text=True,
                    process_group=0,  # so that signals reach its compilers too
                )
                self._running.add(worker)
            with contextlib.suppress(BrokenPipeError):
                self._serve(worker)
            self._running.remove(worker)
            if worker.wait() and not self._is_closed:
                print(f"{name} failed:\n{log.read_text(errors='replace')[-1500:]}", flush=True)
                return

    def _serve(self, worker: subprocess.Popen) -> None:
        assert worker.stdout is not None
        for line in worker.stdout:
            if line.strip() == _PAUSE:
                with self._mutex:
                    self._signal(signal.SIGSTOP, but=worker)
                    try:
                        print(file=worker.stdin, flush=True)
                        any(later.strip() == _RESUME for later in worker.stdout)
                    finally:
                        self._signal(signal.SIGCONT)
                print(file=worker.stdin, flush=True)
            elif line.startswith("{"):
                with self._mutex:
                    self._on_report(json.loads(line))

    def _signal(self, number: int, but: subprocess.Popen | None = None) -> None:
        for worker in self._running - {but}:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, number)

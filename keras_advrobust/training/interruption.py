"""Turns SIGTERM and Ctrl-C into a request to stop at the end of a step, on every worker."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from keras_advrobust.distributed import from_each_worker
from keras_advrobust.errors import Interrupted
from keras_advrobust.terminal import log

_SIGNALS = signal.SIGINT, signal.SIGTERM


class StopRequest:
    def __init__(self) -> None:
        self._signal = 0

    def agreed_signal(self) -> int:
        """The signal that any worker has had, or 0. All workers must ask at the same step."""
        return max(from_each_worker(self._signal))

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Inside, a first signal is only noted, and a second stops at once."""

        def note(number: int, _: object) -> None:
            if self._signal:
                raise Interrupted(number)
            self._signal = number
            log.info("Stopping after this step, to save it. Press Ctrl-C again to stop at once.")

        if threading.current_thread() is not threading.main_thread():
            yield  # only that thread gets signals
            return
        before = {number: signal.signal(number, note) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

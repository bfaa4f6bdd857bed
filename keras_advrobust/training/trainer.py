"""Takes training steps for Orbit's Controller, and handles divergence, SIGTERM and Ctrl-C."""

import collections
import contextlib
import math
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orbit
import tensorflow as tf

from keras_advrobust.distributed import gather_from_workers, is_chief
from keras_advrobust.errors import Interrupted, UserError
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.step import LOST_GRADIENTS
from keras_advrobust.training.state import TrainingState
from keras_advrobust.utils.terminal import log

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_SECONDS_BETWEEN_CHECKPOINTS = 600
_MAX_LOST_GRADIENTS = 0.01  # the fraction of an attack's gradients that float16 may lose
# Training has diverged if the median of the latest losses is this many times the stage's first.
_MAX_LOSS_GROWTH = 100
_LOSS_WINDOW = 9
_MAX_LOSS = 1e6
_NOT_FINITE = "the loss or the weights became NaN or infinite"


class Trainer(orbit.AbstractTrainer):
    """Takes steps, stops on divergence, and never checkpoints weights that are not finite."""

    def __init__(
        self,
        state: TrainingState,
        batches: Iterable[Any],
        batch_size: int,
        run: RunFolder,
        on_step: Callable[[float], None],
    ) -> None:
        super().__init__()
        self._state, self._run, self._on_step = state, run, on_step
        self._batches = iter(batches)
        self._batch_size = batch_size
        self._saved_at = time.monotonic()
        self._has_warned = False
        self._first_losses: dict[str, float] = {}  # by stage
        self._loss_ratios: collections.deque[float] = collections.deque(maxlen=_LOSS_WINDOW)
        self.stop_request = _StopRequest()

    def train(self, num_steps: tf.Tensor) -> dict[str, float]:
        (stage, model, *_), started = self._state.next_phase(), time.monotonic()
        model.reset_metrics()
        for _ in range(int(num_steps)):
            logs = self._state.take_step(self._next_batch())
            loss = float(logs["loss"])
            self._check_loss(stage, loss)
            self._on_step(loss)
            if number := self.stop_request.received_signal():
                self._save_before_stopping()
                raise Interrupted(number)
            if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
                self.save_checkpoint()
        self._warn_if_gradients_are_lost(float(logs.get(LOST_GRADIENTS, 0.0)))
        return {name: float(value) for name, value in logs.items()} | {
            "learning_rate": float(model.optimizer.learning_rate),
            "images_per_second": int(num_steps) * self._batch_size / (time.monotonic() - started),
        }

    def save_checkpoint(self) -> None:
        if not self._state.average.is_finite():
            raise self._divergence_error(_NOT_FINITE)
        if is_chief():
            self._state.save(self._run.checkpoints)
        self._saved_at = time.monotonic()

    def _next_batch(self) -> Any:
        try:
            return next(self._batches)
        except tf.errors.OpError:  # as when an image is deleted during the run
            if self._state.step and is_chief():
                self._save_before_stopping()
            raise

    def _save_before_stopping(self) -> None:
        self.save_checkpoint()
        log.info(f"Saved step {self._state.step}. The same command resumes from it.")

    def _check_loss(self, stage: str, loss: float) -> None:
        if not math.isfinite(loss):
            raise self._divergence_error(_NOT_FINITE)
        if loss > _MAX_LOSS:  # at once, so that no checkpoint holds it
            raise self._divergence_error(f"the loss rose to {loss:.3g}")
        first = self._first_losses.setdefault(stage, loss)
        self._loss_ratios.append(loss / max(first, 1))
        if statistics.median_low(self._loss_ratios) > _MAX_LOSS_GROWTH:
            raise self._divergence_error(f"the loss rose from {first:.3g} to {loss:.3g}")

    def _warn_if_gradients_are_lost(self, lost: float) -> None:
        # The loss scale takes some steps to come down to where nothing overflows.
        has_settled = self._state.next_phase().optimizer.iterations.numpy() > 20
        if lost > _MAX_LOST_GRADIENTS and has_settled and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"In float16, {lost:.0%} of the attack's gradients underflow or overflow, which "
                "weakens it. Use `precision='bfloat16'` or 'float32'."
            )

    def _divergence_error(self, symptom: str) -> UserError:
        message = (
            f"Training diverged at step {self._state.step}: {symptom}. "
            "Lower `learning_rate` or raise `batch_size`."
        )
        if self._run.has_checkpoint():
            message += f" The last good checkpoint in {self._run.checkpoints} is kept."
        if self._run.best_model.exists():
            message += (
                f" To go on from the best model, set `init_from='{self._run.path}'` "
                "and choose a new `model_dir`."
            )
        return UserError(message)


class _StopRequest:
    """Turns SIGTERM and Ctrl-C into a request to stop after the current step, on every worker."""

    def __init__(self) -> None:
        self._signal = 0

    def received_signal(self) -> int:
        """The signal that any worker received, or 0. All workers must call it at the same step."""
        return max(gather_from_workers(self._signal))

    @contextlib.contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Within the block, the first signal is only recorded, and a second stops at once."""

        def record(number: int, _: object) -> None:
            if self._signal:
                raise Interrupted(number)
            self._signal = number
            log.info("Stopping after this step, to save it. Press Ctrl-C again to stop at once.")

        if threading.current_thread() is not threading.main_thread():
            yield  # only that thread gets signals
            return
        before = {number: signal.signal(number, record) for number in _STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

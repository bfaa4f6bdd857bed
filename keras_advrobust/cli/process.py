"""Process-wide setup: devices, logging, the allocator and signals. Only commands may do this."""

import contextlib
import ctypes
import gc
import logging
import math
import os
import platform
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from keras_advrobust.errors import Interrupted
from keras_advrobust.utils.terminal import log

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_SECONDS_TO_CLEAN_UP = 3.0


def prepare_process(
    strategy: str = "one_device",
    tpu: str = "local",
    batch_size: Callable[[], Any] = lambda: None,
    uses_gpu: bool = True,
) -> Any:
    """Starts TensorFlow, and returns the distribution strategy. See `make_strategy`."""
    is_quiet = _configure_environment()
    if strategy in ("auto", "multi_worker_mirrored") and os.environ.get("TF_CONFIG"):
        log.info("Waiting for every worker in TF_CONFIG to start.")
    with muted() if is_quiet else contextlib.nullcontext():
        import tensorflow as tf

        from keras_advrobust.distributed import gpus
        from keras_advrobust.distributed.strategies import make_strategy

        if not uses_gpu:
            with contextlib.suppress(RuntimeError):  # the calling program has started TensorFlow
                tf.config.set_visible_devices([], "GPU")
        available = len(tf.config.get_visible_devices("GPU"))
        chosen = make_strategy(strategy, tpu, batch_size)
        hint = gpus.unused_gpu_hint() if uses_gpu and strategy != "tpu" else None
        if chosen.num_replicas_in_sync > 1:  # TensorFlow's cluster handler would swallow SIGTERM
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_quiet:
            tf.function(tf.square, jit_compile=True)(tf.ones(1))  # XLA prints its notice here
            for name in "tensorflow", "absl", "huggingface_hub":
                logging.getLogger(name).setLevel(logging.ERROR)
    if hint:
        log.warning(
            f"This machine has an NVIDIA GPU that TensorFlow cannot use, so this runs on the CPU. "
            f"{hint} To use the CPU without this warning, set CUDA_VISIBLE_DEVICES=-1."
        )
    if strategy == "auto" and (used := len(tf.config.get_visible_devices("GPU"))) < available:
        log.warning(
            f"Using {used} of the {available} GPUs. "
            f"To use all, make BATCH_SIZE a multiple of {available}."
        )
    return chosen


def _configure_environment() -> bool:
    """Sets the environment, and returns whether TensorFlow's start-up should be silenced."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_prefer_vector_width=512"
    )  # if the CPU has AVX-512
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or it reserves all GPU memory
    if platform.machine() == "x86_64":  # oneDNN is off by default on older CPUs, but helps them
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    gc.set_threshold(100_000)  # tracing makes millions of objects that all stay alive
    if platform.libc_ver()[0] == "glibc":
        # Handing freed tensors back to the system costs a page fault for each page of the next.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MMAP_MAX, 0)
    is_quiet = "TF_CPP_MIN_LOG_LEVEL" not in os.environ
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    return is_quiet


@contextlib.contextmanager
def interrupt_on_signals() -> Iterator[None]:
    """Makes a stop signal raise `Interrupted`, so that cleanup code runs."""
    latest = -math.inf

    def stop(number: int, _: object) -> None:
        nonlocal latest
        # `timeout` signals the process and then its group, and people press Ctrl-C twice.
        if time.monotonic() - latest > _SECONDS_TO_CLEAN_UP:
            latest = time.monotonic()
            raise Interrupted(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only that one gets signals
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
                # Leave a signal alone if nohup ignores it or a calling program handles it.
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Discards standard error, for native start-up notices that ignore the log level."""
    original = os.dup(2)
    with open(os.devnull, "wb") as sink:  # noqa: PTH123
        os.dup2(sink.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)

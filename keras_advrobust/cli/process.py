"""Settings for a whole process, which a command may make and a library must not."""

import contextlib
import ctypes
import gc
import logging
import os
import platform
import signal
from collections.abc import Iterator
from typing import Any

from keras_advrobust.terminal import log

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def prepare_process(strategy: str = "one_device", tpu: str = "local") -> Any:
    """Starts TensorFlow, and returns the strategy of that name."""
    is_quiet = _configure()
    if strategy in ("auto", "multi_worker_mirrored") and os.environ.get("TF_CONFIG"):
        log.info("Waiting for every worker in TF_CONFIG to start.")
    with muted() if is_quiet else contextlib.nullcontext():
        import tensorflow as tf

        from keras_advrobust.distributed.strategies import make_strategy

        chosen = make_strategy(strategy, tpu)
        if chosen.num_replicas_in_sync > 1:  # a cluster's own handler would swallow it
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_quiet:
            tf.function(tf.square, jit_compile=True)(tf.ones(1))
            for name in "tensorflow", "absl", "huggingface_hub":
                logging.getLogger(name).setLevel(logging.ERROR)
    return chosen


def _configure() -> bool:
    """Returns whether TensorFlow has yet to start, and should do so quietly."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_prefer_vector_width=512")  # where there are such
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
def muted() -> Iterator[None]:
    """Some start-up notices, XLA's among them, ignore the log level. Each is printed only once."""
    original = os.dup(2)
    with open(os.devnull, "wb") as sink:  # noqa: PTH123
        os.dup2(sink.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)

"""Settings for a whole process, which a command may make and a library must not."""

import ctypes
import functools
import logging
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@functools.cache
def prepare_process() -> None:
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if platform.libc_ver()[0] == "glibc":
        # Handing freed tensors back to the system costs a page fault for each page of the next.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MMAP_MAX, 0)
    if "TF_CPP_MIN_LOG_LEVEL" not in os.environ:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        _start_tensorflow_quietly()


def _start_tensorflow_quietly() -> None:
    """Some start-up notices, XLA's among them, ignore the log level. Each is printed only once."""
    original = os.dup(2)
    with open(os.devnull, "wb") as sink:  # noqa: PTH123
        os.dup2(sink.fileno(), 2)
    try:
        import tensorflow as tf

        tf.function(tf.square, jit_compile=True)(tf.ones(1))
    finally:
        os.dup2(original, 2)
        os.close(original)
    for name in "tensorflow", "absl", "huggingface_hub":
        logging.getLogger(name).setLevel(logging.ERROR)

"""From Ampere on, a GPU multiplies float32 with 10 bits of mantissa unless told not to."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Holds, in the whole process, for the kernels that run inside and for what XLA compiles there.

    Tracing does not read the setting, so it must be around the calls.
    """
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)

"""What the values of 16-bit images mean. The files do not say, and CT exports differ."""

from typing import Any

import numpy as np
import tensorflow as tf

FULL_SCALE = 65535
_EIGHT_BIT_STEP = 257
# Wide enough for the padding outside the field of view and for metal.
_HOUNSFIELD_LIMIT = 8192
_AIR_AND_LUNG = (-1100, -400)
_SELF_EVIDENT_OFFSETS = (32768, 0)


def to_hounsfield(values: tf.Tensor, offset: int) -> tf.Tensor:
    """Wraps around, so that offset 0 reads signed values that were saved as unsigned."""
    return (tf.cast(values, tf.int32) - offset + 32768) % 65536 - 32768


def share_beyond_hounsfield(values: tf.Tensor, offset: int) -> tf.Tensor:
    """The share of the values that no scanner measures. Zeros may be padding, and don't count."""
    measured = to_hounsfield(tf.boolean_mask(values, tf.cast(values, tf.int32) > 0), offset)
    beyond = tf.cast(tf.abs(measured) > _HOUNSFIELD_LIMIT, tf.float32)
    return tf.math.divide_no_nan(tf.reduce_sum(beyond), tf.cast(tf.size(beyond), tf.float32))


def uses_full_scale(values: tf.Tensor) -> tf.Tensor:
    """Whether 0 is black and 65535 white: the values are widened bytes, or fit no CT encoding."""
    is_widened = tf.reduce_all(tf.cast(values, tf.int32) % _EIGHT_BIT_STEP == 0)
    beyond = [share_beyond_hounsfield(values, offset) for offset in _SELF_EVIDENT_OFFSETS]
    return is_widened | (tf.reduce_min(beyond) > 0.01)


def infer_encoding(values: np.ndarray) -> dict[str, Any]:
    """The `Preprocessing` setting that suits a sample of uint16 values; none for full scale."""
    if uses_full_scale(values):
        return {}
    for offset in _SELF_EVIDENT_OFFSETS:
        hounsfield = to_hounsfield(values, offset).numpy()
        if np.mean((hounsfield > _AIR_AND_LUNG[0]) & (hounsfield < _AIR_AND_LUNG[1])) > 0.01:
            return {"hounsfield_offset": offset}
    # HU + 1024 looks like any other 12-bit data, and a linear scale loses nothing of either.
    brightest = int(np.percentile(values[values > 0], 99.9))
    return {"white_level": 2 ** brightest.bit_length() - 1}

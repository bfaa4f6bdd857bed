"""Converts stored pixel values to network input, for training, prediction and the export.

A 16-bit image does not say what its values mean, and CT exports differ, so that is a setting.
"""

import dataclasses
import math
import re
from typing import Any, Self

import numpy as np
import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.io.images import decode_image, decode_png, is_sixteen_bit_png

WINDOWS = {"lung": (-600.0, 1500.0), "mediastinal": (40.0, 400.0)}
"""Level and width, in Hounsfield units."""

SIXTEEN_BIT_ERROR = (
    "This 16-bit image would come out blank or washed out. Save it as the training images were, "
    "or train with Preprocessing.white_level (4095 for 12 bits) or Preprocessing.hounsfield_offset "
    "(1024 for HU + 1024) set to suit it."
)
_MAX_CLIPPED_FRACTION = 0.25
_FULL_SCALE = 65535
_EIGHT_BIT_STEP = 257
# Wide enough for the padding outside the field of view and for metal.
_HOUNSFIELD_LIMIT = 8192
_AIR_AND_LUNG = (-1100, -400)
_DETECTABLE_OFFSETS = (32768, 0)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How CT files become network input. It is stored with a model.

    Each `from_*` method returns float32 RGB [height, width, 3] in [0, 1].

    Args:
        image_size: A side, or (height, width).
        window: The CT window: "lung", "mediastinal", (level, width) or "level,width". It applies
            only to inputs in Hounsfield units.
        slice_range: The part of a volume to use, from 0 at the feet to 1 at the head.
        max_slices: Reduces that part to this many evenly spaced slices.
        white_level: The value that is white in 16-bit images.
        hounsfield_offset: 16-bit images hold Hounsfield units plus this offset, and are windowed.
    """

    image_size: int | tuple[int, int] = 224
    window: str | tuple[float, float] = "lung"
    slice_range: tuple[float, float] = (0.3, 0.7)
    max_slices: int | None = None
    white_level: int | None = None
    hounsfield_offset: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list):  # from JSON or gin
                object.__setattr__(self, name, tuple(value))
        _parse_window(self.window)
        if np.shape(self.image_size) not in [(), (2,)] or not all(map(_is_count, self.size)):
            raise UserError(f"`image_size` is {self.image_size!r}. Give a side or (height, width).")
        if np.shape(self.slice_range) != (2,) or not (
            0 <= self.slice_range[0] < self.slice_range[1] <= 1
        ):
            raise UserError(
                f"Preprocessing.slice_range is {self.slice_range!r}. "
                "Give rising fractions, such as (0.3, 0.7)."
            )
        for name in ("max_slices", "white_level"):
            if (value := getattr(self, name)) is not None and not _is_count(value):
                raise UserError(f"Preprocessing.{name} is {value!r}. Give a whole number above 0.")
        if self.white_level is not None and self.hounsfield_offset is not None:
            raise UserError("Set only one of Preprocessing.white_level and hounsfield_offset.")

    def with_window(self, window: str | tuple[float, float] | None) -> Self:
        """A copy with another window. None keeps this one."""
        return self if window is None else dataclasses.replace(self, window=window)

    @property
    def size(self) -> tuple[int, int]:
        size = self.image_size
        return size if isinstance(size, tuple) else (size, size)

    def select_slices(self, count: int) -> np.ndarray:
        """The numbers of the slices to use out of `count`: those centred in the range, or one."""
        start, stop = self.slice_range
        centres = (np.arange(count) + 0.5) / count
        chosen = np.flatnonzero((centres >= start) & (centres <= stop))
        if not chosen.size:
            return np.array([int((start + stop) / 2 * count)])
        kept = min(chosen.size, self.max_slices or chosen.size)
        return chosen[((np.arange(kept) + 0.5) * chosen.size / kept).astype(int)]

    def from_bytes(self, encoded: tf.Tensor) -> tf.Tensor:
        """From a scalar string with a PNG of 8 or 16 bits, or a JPEG, BMP, GIF or WebP."""
        return tf.cond(
            is_sixteen_bit_png(encoded),
            lambda: self.from_sixteen_bit(decode_png(encoded, tf.uint16)),
            lambda: self.from_pixels(decode_image(encoded)),
        )

    def from_pixels(self, pixels: tf.Tensor) -> tf.Tensor:
        """From uint8 [any height, any width, 1 or 3]."""
        # The graph optimizer turns some divisions into products, which round differently.
        return self.from_intensities(tf.cast(pixels, tf.float32) * (1 / 255))

    def from_hounsfield(self, hounsfield: tf.Tensor) -> tf.Tensor:
        """From one slice [any height, any width] in Hounsfield units."""
        hounsfield = tf.debugging.check_numerics(
            tf.cast(hounsfield, tf.float32), "Hounsfield units must be finite"
        )
        return self.from_intensities(self._apply_window(hounsfield)[..., tf.newaxis])

    def from_sixteen_bit(self, values: tf.Tensor) -> tf.Tensor:
        """From uint16 [any height, any width, 1 or 3]. Fails if the encoding does not fit."""
        if self.hounsfield_offset is not None:
            offset = self.hounsfield_offset
            is_valid = _fraction_beyond_hounsfield(values, offset) <= _MAX_CLIPPED_FRACTION
            intensities = self._apply_window(_to_hounsfield(values, offset))
        elif self.white_level is not None:
            intensities = tf.cast(values, tf.float32) / self.white_level
            is_valid = tf.reduce_mean(tf.cast(intensities > 1, tf.float32)) <= _MAX_CLIPPED_FRACTION
        else:
            intensities = tf.cast(values, tf.float32) / _FULL_SCALE
            is_valid = _uses_full_scale(values)
        with tf.control_dependencies([tf.debugging.Assert(is_valid, [SIXTEEN_BIT_ERROR])]):
            return self.from_intensities(intensities)

    def from_intensities(self, intensities: tf.Tensor) -> tf.Tensor:
        """From float32 [any height, any width, 1 or 3], with black at 0 and white at 1."""
        resized = tf.image.resize(tf.clip_by_value(intensities, 0, 1), self.size, antialias=True)
        # The resampling weights can sum to a rounding error above 1.
        return tf.broadcast_to(tf.minimum(resized, 1), [*self.size, 3])

    def _apply_window(self, hounsfield: tf.Tensor) -> tf.Tensor:
        level, width = _parse_window(self.window)
        return (tf.cast(hounsfield, tf.float32) - level) / width + 0.5


def infer_encoding(values: np.ndarray) -> dict[str, Any]:
    """The `Preprocessing` setting that suits a sample of uint16 values; none for full scale."""
    if _uses_full_scale(values):
        return {}
    for offset in _DETECTABLE_OFFSETS:
        hounsfield = _to_hounsfield(values, offset).numpy()
        if np.mean((hounsfield > _AIR_AND_LUNG[0]) & (hounsfield < _AIR_AND_LUNG[1])) > 0.01:
            return {"hounsfield_offset": offset}
    # HU + 1024 looks like any other 12-bit data, and a linear scale loses nothing of either.
    brightest = int(np.percentile(values[values > 0], 99.9))
    return {"white_level": 2 ** brightest.bit_length() - 1}


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0


def _parse_window(window: Any) -> tuple[float, float]:
    numbers = window
    if isinstance(window, str):
        numbers = WINDOWS.get(window.casefold()) or re.split("[,/]", window.strip("()[] "))
    try:
        level, width = map(float, numbers)
    except (TypeError, ValueError):
        level = width = math.nan
    if not (math.isfinite(level) and 0 < width < math.inf):
        raise UserError(
            f"The window is {window!r}. Give {' or '.join(WINDOWS)}, or a level and a positive "
            "width in Hounsfield units, such as -600,1500."
        )
    return level, width


def _to_hounsfield(values: tf.Tensor, offset: int) -> tf.Tensor:
    """Wraps around, so that offset 0 reads signed values that were saved as unsigned."""
    return (tf.cast(values, tf.int32) - offset + 32768) % 65536 - 32768


def _fraction_beyond_hounsfield(values: tf.Tensor, offset: int) -> tf.Tensor:
    """The fraction of values outside any scanner's range. Zeros may be padding, and are ignored."""
    measured = _to_hounsfield(tf.boolean_mask(values, tf.cast(values, tf.int32) > 0), offset)
    beyond = tf.cast(tf.abs(measured) > _HOUNSFIELD_LIMIT, tf.float32)
    return tf.math.divide_no_nan(tf.reduce_sum(beyond), tf.cast(tf.size(beyond), tf.float32))


def _uses_full_scale(values: tf.Tensor) -> tf.Tensor:
    """Whether 0 is black and 65535 white: the values are widened bytes, or fit no CT encoding."""
    is_widened = tf.reduce_all(tf.cast(values, tf.int32) % _EIGHT_BIT_STEP == 0)
    beyond = [_fraction_beyond_hounsfield(values, offset) for offset in _DETECTABLE_OFFSETS]
    return is_widened | (tf.reduce_min(beyond) > 0.01)

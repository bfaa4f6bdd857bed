"""The one path from stored values to network input, for training, prediction and the export."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.io.images import decode_image, decode_png, is_sixteen_bit_png

WINDOWS = {"lung": (-600.0, 1500.0), "mediastinal": (40.0, 400.0)}
"""Level and width, in Hounsfield units."""

SIXTEEN_BIT_REFUSAL = (
    "This 16-bit image would come out blank or washed out. Save it as the training images were, "
    "or train with Preprocessing.white_level (4095 for 12 bits) or Preprocessing.hounsfield_offset "
    "(1024 for HU + 1024) set to suit it."
)
_MOST_CLIPPED = 0.25


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Stored with a model. Each `from_*` method gives float32 RGB [height, width, 3] in [0, 1].

    Attributes:
        image_size: A side, or (height, width).
        window: A name in `WINDOWS`, (level, width) or "level,width". Applies to Hounsfield units.
        slice_range: The part of a volume to use, from 0 at the feet to 1 at the head.
        max_slices: Thins that part out to this many evenly spaced slices.
        white_level: The value that is white in 16-bit images.
        hounsfield_offset: 16-bit images hold Hounsfield units plus this, and are windowed.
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
        _level_and_width(self.window)
        if np.shape(self.image_size) not in [(), (2,)] or not all(map(_is_count, self.size)):
            raise UserError(f"image_size is {self.image_size!r}. Give a side or (height, width).")
        if np.shape(self.slice_range) != (2,) or not (
            0 <= self.slice_range[0] < self.slice_range[1] <= 1
        ):
            raise UserError(
                f"slice_range is {self.slice_range!r}. Give rising fractions, such as (0.3, 0.7)."
            )
        for name in ("max_slices", "white_level"):
            if getattr(self, name) is not None and not _is_count(getattr(self, name)):
                raise UserError(f"{name} is {getattr(self, name)!r}. Give a whole number above 0.")
        if self.white_level is not None and self.hounsfield_offset is not None:
            raise UserError("white_level and hounsfield_offset exclude each other. Set only one.")

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return cls(**values)

    def with_window(self, window: str | tuple[float, float] | None) -> Self:
        """A copy with another window. None keeps this one."""
        return self if window is None else dataclasses.replace(self, window=window)

    @property
    def size(self) -> tuple[int, int]:
        size = self.image_size
        return size if isinstance(size, tuple) else (size, size)

    @property
    def level_and_width(self) -> tuple[float, float]:
        return _level_and_width(self.window)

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
        # Only some graphs are optimised from a division to this, which rounds differently.
        return self.from_intensities(tf.cast(pixels, tf.float32) * (1 / 255))

    def from_hounsfield(self, hounsfield: tf.Tensor) -> tf.Tensor:
        """From one slice [any height, any width] in Hounsfield units."""
        hounsfield = tf.debugging.check_numerics(
            tf.cast(hounsfield, tf.float32), "Hounsfield units must be finite"
        )
        return self.from_intensities(self._windowed(hounsfield)[..., tf.newaxis])

    def from_sixteen_bit(self, values: tf.Tensor) -> tf.Tensor:
        """From uint16 [any height, any width, 1 or 3]. Refuses what the settings do not suit."""
        if self.hounsfield_offset is not None:
            offset = self.hounsfield_offset
            suits = share_beyond_hounsfield(values, offset) <= _MOST_CLIPPED
            intensities = self._windowed(to_hounsfield(values, offset))
        elif self.white_level is not None:
            intensities = tf.cast(values, tf.float32) / self.white_level
            suits = tf.reduce_mean(tf.cast(intensities > 1, tf.float32)) <= _MOST_CLIPPED
        else:
            intensities = tf.cast(values, tf.float32) / FULL_SCALE
            suits = uses_full_scale(values)
        with tf.control_dependencies([tf.debugging.Assert(suits, [SIXTEEN_BIT_REFUSAL])]):
            return self.from_intensities(intensities)

    def from_intensities(self, intensities: tf.Tensor) -> tf.Tensor:
        """From float32 [any height, any width, 1 or 3], with black at 0 and white at 1."""
        resized = tf.image.resize(tf.clip_by_value(intensities, 0, 1), self.size, antialias=True)
        # The resampling weights can sum to a rounding error above 1.
        return tf.broadcast_to(tf.minimum(resized, 1), [*self.size, 3])

    def _windowed(self, hounsfield: tf.Tensor) -> tf.Tensor:
        level, width = self.level_and_width
        return (tf.cast(hounsfield, tf.float32) - level) / width + 0.5


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0


def _level_and_width(window: Any) -> tuple[float, float]:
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

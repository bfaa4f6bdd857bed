"""Turns one image, volume file or DICOM series into network input."""

import dataclasses
import functools
import io
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
import tensorflow as tf

from keras_advrobust.classification.data.formats.volumes import read_volume
from keras_advrobust.classification.data.inputs import TIFF_SUFFIXES, is_image, is_volume
from keras_advrobust.classification.data.preprocessing import (
    SIXTEEN_BIT_ERROR,
    Preprocessing,
    infer_encoding,
)
from keras_advrobust.errors import UserError
from keras_advrobust.io.damage import require_complete_jpeg
from keras_advrobust.io.image_header import tiff_pixel_count
from keras_advrobust.io.images import FORMATS, decode_png, is_sixteen_bit_png, rejection_reason
from keras_advrobust.io.limits import MAX_PIXELS, TOO_MANY_PIXELS
from keras_advrobust.io.problems import Problem, WithProblems

_Converter = Callable[[Preprocessing, tf.Tensor], tf.Tensor]
_CHANNELS_LAST = [None, None, None]
_INPUT_SPECS: dict[_Converter, tf.TensorSpec] = {
    Preprocessing.from_bytes: tf.TensorSpec([], tf.string),
    Preprocessing.from_pixels: tf.TensorSpec(_CHANNELS_LAST, tf.uint8),
    Preprocessing.from_sixteen_bit: tf.TensorSpec(_CHANNELS_LAST, tf.uint16),
    Preprocessing.from_intensities: tf.TensorSpec(_CHANNELS_LAST, tf.float32),
    Preprocessing.from_hounsfield: tf.TensorSpec([None, None], tf.float32),
}
_FILES_TO_INFER_FROM = 32


@dataclasses.dataclass(frozen=True)
class OpenedInput:
    """The selected slices of an input, as the file stores them."""

    path: Path
    converter: _Converter
    slices: Sequence[bytes | np.ndarray]
    slice_numbers: Sequence[int] = (0,)  # counted from the feet
    patient: str | None = None
    problems: Sequence[Problem] = ()

    @property
    def is_encoded(self) -> bool:
        """Whether `Preprocessing.from_bytes` reads the file as it is."""
        return self.converter is Preprocessing.from_bytes

    def images(self, preprocessing: Preprocessing) -> np.ndarray:
        """float32 [slices, height, width, 3] in [0, 1]."""
        convert = _trace_converter(self.converter, preprocessing)
        try:
            return np.stack([convert(tf.constant(values)).numpy() for values in self.slices])
        except tf.errors.InvalidArgumentError as error:
            if SIXTEEN_BIT_ERROR in error.message:
                raise UserError(f"{self.path}: {SIXTEEN_BIT_ERROR}") from error
            if reason := rejection_reason(error):
                raise UserError(f"{self.path} {reason}") from error
            hint = "Replace or remove it" if is_image(self.path) else "Give one of these"
            raise UserError(
                f"{self.path} is damaged, or is not TIFF, NIfTI, DICOM, {FORMATS}. {hint}."
            ) from error


def load_input(path: Path, preprocessing: Preprocessing) -> np.ndarray:
    """Reads an input's selected slices as float32 [slices, height, width, 3] in [0, 1]."""
    return open_input(path, preprocessing).images(preprocessing)


def open_input(path: Path, preprocessing: Preprocessing) -> OpenedInput:
    if not is_volume(path):
        return _open_image(path)
    volume = read_volume(path)
    numbers = preprocessing.select_slices(len(volume.hounsfield)).tolist()
    slices = list(volume.hounsfield[numbers].astype(np.float32))
    converter = Preprocessing.from_hounsfield
    return OpenedInput(path, converter, slices, numbers, volume.patient, volume.problems)


def fit_encoding(
    preprocessing: Preprocessing, paths: Sequence[Path]
) -> WithProblems[Preprocessing]:
    """Infers what 16-bit values mean from a sample of the images, unless that is already set."""
    if preprocessing.white_level is not None or preprocessing.hounsfield_offset is not None:
        return preprocessing, []
    sample = paths[:: max(1, len(paths) // _FILES_TO_INFER_FROM)]
    values = np.concatenate([_sixteen_bit_values(path) for path in sample])
    encoding = infer_encoding(values)
    problems = [
        Problem(
            f"The 16-bit images hold {values.min()} to {values.max()}, so they are read with "
            f"Preprocessing.{name} = {value}",
            hint="If that is wrong, set Preprocessing.white_level, or "
            "Preprocessing.hounsfield_offset (1024 for HU + 1024) to apply the window.",
        )
        for name, value in encoding.items()
    ]
    return dataclasses.replace(preprocessing, **encoding), problems


def _open_image(path: Path) -> OpenedInput:
    try:
        encoded = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    if path.suffix.lower() not in TIFF_SUFFIXES:
        require_complete_jpeg(path, encoded)
        return OpenedInput(path, Preprocessing.from_bytes, [encoded])
    values = _decode_tiff(encoded, path)
    if values.dtype == np.uint8:
        return OpenedInput(path, Preprocessing.from_pixels, [values])
    if values.dtype == np.uint16:
        return OpenedInput(path, Preprocessing.from_sixteen_bit, [values])
    values = values.astype(np.float32)
    if values.min() >= 0 and values.max() <= 1:
        return OpenedInput(path, Preprocessing.from_intensities, [values])
    if values.min() < -1 and values.max() > 1 and values.shape[-1] == 1:
        return OpenedInput(path, Preprocessing.from_hounsfield, [values[..., 0]])
    raise UserError(
        f"{path} holds {values.min():g} to {values.max():g}, which is neither 0 to 1 nor "
        "Hounsfield units. Save it with unsigned 8- or 16-bit values."
    )


def _sixteen_bit_values(path: Path) -> np.ndarray:
    """A flat sample of a 16-bit image's values. Empty for any other input."""
    values = np.zeros(0, np.uint16)
    try:
        if not is_volume(path):
            opened = _open_image(path)
            if opened.converter is Preprocessing.from_sixteen_bit:
                values = np.ravel(opened.slices[0])
            elif opened.is_encoded and is_sixteen_bit_png(opened.slices[0]):
                values = np.ravel(decode_png(opened.slices[0], tf.uint16)[..., 0])
    except (UserError, tf.errors.InvalidArgumentError):
        pass  # reported with the other unreadable files, when all are read
    return values[:: 1 + values.size // 50_000]


@functools.lru_cache(maxsize=32)
def _trace_converter(
    converter: _Converter, preprocessing: Preprocessing
) -> Callable[..., tf.Tensor]:
    function = tf.function(lambda values: converter(preprocessing, values), autograph=False)
    return function.get_concrete_function(_INPUT_SPECS[converter])


def _decode_tiff(encoded: bytes, path: Path) -> np.ndarray:
    """Returns [height, width, 1 or 3 (RGB)] in the file's dtype. TensorFlow has no TIFF decoder."""
    if tiff_pixel_count(io.BytesIO(encoded)) > MAX_PIXELS:  # OpenCV has its own limit too
        raise UserError(f"{path} {TOO_MANY_PIXELS}")
    try:
        data = np.frombuffer(encoded, np.uint8)
        _, pages = cv2.imdecodemulti(data, cv2.IMREAD_UNCHANGED, range=(0, 2))
    except cv2.error:
        pages = ()
    if not pages:
        raise UserError(f"{path} is damaged, or is not a TIFF image. Replace or remove it.")
    if len(pages) > 1:
        raise UserError(f"{path} has several pages. Save it as NIfTI, or one slice per file.")
    pixels = np.atleast_3d(pages[0])
    return pixels[..., 2::-1] if pixels.shape[-1] >= 3 else pixels[..., :1]

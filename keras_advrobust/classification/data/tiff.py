"""Reads TIFF images, for which TensorFlow has no decoder."""

import contextlib
import io
from pathlib import Path

import cv2
import numpy as np
from PIL.TiffImagePlugin import TiffImageFile

from keras_advrobust.errors import UserError
from keras_advrobust.reading.limits import MAX_PIXELS, TOO_MANY_PIXELS


def decode_tiff(encoded: bytes, path: Path) -> np.ndarray:
    """[height, width, 1 or 3 (RGB)], in the file's own number type. `path` is for messages."""
    if _pixel_count(encoded) > MAX_PIXELS:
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


def _pixel_count(encoded: bytes) -> int:
    """From the header. 0 for the number types that only OpenCV reads, which has its own limit."""
    with contextlib.suppress(SyntaxError, OSError, ValueError):
        image = TiffImageFile(io.BytesIO(encoded))
        return image.width * image.height
    return 0

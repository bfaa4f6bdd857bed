"""Reads TIFF images, for which TensorFlow has no decoder."""

from pathlib import Path

import cv2
import numpy as np

from keras_advrobust.errors import UserError


def decode_tiff(encoded: bytes, path: Path) -> np.ndarray:
    """[height, width, 1 or 3 (RGB)], in the file's own number type. `path` is for messages."""
    try:
        _, pages = cv2.imdecodemulti(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        pages = ()
    if not pages:
        raise UserError(f"{path} is damaged, or is not a TIFF image. Replace or remove it.")
    if len(pages) > 1:
        raise UserError(f"{path} has {len(pages)} pages. Save it as NIfTI, or one slice per file.")
    pixels = np.atleast_3d(pages[0])
    return pixels[..., 2::-1] if pixels.shape[-1] >= 3 else pixels[..., :1]

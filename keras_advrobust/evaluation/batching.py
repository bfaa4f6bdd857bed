"""Batch sizes for inference. They bound memory, which grows with pixels, and change no result."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

from keras_advrobust.errors import UserError
from keras_advrobust.io.image_header import read_header, tiff_pixel_count


def images_per_batch(image_size: Sequence[int], max_pixels: int, max_images: int) -> int:
    """As many images as both limits allow, and at least one."""
    return max(1, min(max_pixels // math.prod(image_size), max_images))


def pixel_count(path: Path) -> int:
    """Estimates it from the header, or else the file's size. The reader reports any bad file."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        with contextlib.suppress(UserError):
            return math.prod(read_header(file).size)
        return tiff_pixel_count(file) or file.seek(0, os.SEEK_END)
    return 0

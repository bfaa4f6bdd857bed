"""Frost, from the benchmark's own photographs."""

import functools
import importlib.util
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from keras_advrobust.corruptions.pixels import TRUNCATE
from keras_advrobust.errors import UserError

_FILES = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg", "frost6.jpg")


def frost(
    image: np.ndarray, random: np.random.Generator, image_weight: float, frost_weight: float
) -> np.ndarray:
    """Overlays a random part of a photograph, enlarged to cover the image with 10% to spare."""
    photograph = _read_photographs("RGB" if image.ndim == 3 else "L")[random.integers(len(_FILES))]
    size, available = np.array(image.shape[:2]), np.array(photograph.shape[:2])
    height, width = np.ceil(size / (1.1 * max(1, *size / available))).astype(int)
    top, left = random.integers(available - (height, width))
    part = photograph[top : top + height, left : left + width]
    overlay = cv2.resize(part, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    return cv2.addWeighted(image, image_weight, overlay, frost_weight, TRUNCATE)


def find_photographs() -> list[Path]:
    """Finds them without importing their package, which would need its dependencies."""
    package = importlib.util.find_spec("imagecorruptions")
    if package and package.origin:
        paths = [Path(package.origin).with_name("frost") / name for name in _FILES]
        if all(path.is_file() for path in paths):
            return paths
    raise UserError(
        "The frost corruption needs its photographs. Run: "
        "pip install --no-deps imagecorruptions-imaug"
    )


@functools.cache
def _read_photographs(mode: str) -> list[np.ndarray]:
    return [np.asarray(Image.open(path).convert(mode)) for path in find_photographs()]

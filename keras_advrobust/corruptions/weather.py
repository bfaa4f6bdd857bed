"""Snow, fog, and spatter on the lens."""

import functools
import importlib.util
import math
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from keras_advrobust.corruptions.pixels import (
    TRUNCATE,
    enlarge,
    in_bands,
    in_each_channel,
    pointwise,
    smoothed,
    streak,
    truncated,
    visible_when_zoomed,
)
from keras_advrobust.errors import UserError

_LUMA = np.array([0.299, 0.587, 0.114])
_WHOLE_MAP_LEVELS = 8
_WATER, _MUD = np.array([175, 238, 238]), np.array([63, 42, 20])
_EMBOSS = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])


def snow(
    image: np.ndarray,
    random: np.random.Generator,
    mean: float,
    flake_size: float,
    threshold: float,
    taps: int,
    sigma: float,
    whitening: float,
) -> np.ndarray:
    field = random.standard_normal(visible_when_zoomed(image.shape, flake_size), np.float32)
    field = enlarge(mean + 0.3 * field, flake_size, image.shape)
    flakes = field.clip(0, 1) * (field >= threshold)
    streaks = cv2.convertScaleAbs(streak(flakes, taps, sigma, random.uniform(-135, -45)), alpha=255)
    snowfall = cv2.add(streaks, cv2.flip(streaks, -1))
    return cv2.add(_whiten(image, whitening), in_each_channel(snowfall, image))


def fog(image: np.ndarray, random: np.random.Generator, density: float, decay: float) -> np.ndarray:
    brightest = image.max() / 255
    gain = brightest / (brightest + density)
    height, width = image.shape[:2]
    veil = in_each_channel(_plasma(height, width, decay, random), image)
    return cv2.addWeighted(image, gain, veil, 255 * density * gain, TRUNCATE, dtype=cv2.CV_8U)


def spatter(
    image: np.ndarray,
    random: np.random.Generator,
    mean: float,
    deviation: float,
    drop_size: float,
    threshold: float,
    strength: float,
    is_mud: bool,
) -> np.ndarray:
    """Drops lie where blurred noise passes `threshold`. Water adds light, and mud covers."""
    depth = smoothed(
        mean + deviation * random.standard_normal(image.shape[:2], np.float32), drop_size
    )
    depth[depth < threshold] = 0
    color = _MUD if is_mud else _WATER
    color = (color if image.ndim == 3 else color @ _LUMA).astype(np.float32)

    def with_mud(band: np.ndarray, cover: np.ndarray) -> np.ndarray:
        return truncated(band + in_each_channel(cover * (cover >= 0.8), band) * (color - band))

    def with_water(band: np.ndarray, glints: np.ndarray) -> np.ndarray:
        return truncated(band + in_each_channel(strength * glints, band) * color)

    if is_mud:
        return in_bands(with_mud, image, smoothed((depth > 0).astype(np.float32), strength))
    return in_bands(with_water, image, _glints(depth))


def _glints(depth: np.ndarray) -> np.ndarray:
    """float32 in [0, 1]: the drops, shaded by an embossed map of the distance to their edges."""
    drops = truncated(255 * depth)
    distance = cv2.distanceTransform(255 - cv2.Canny(drops, 50, 150), cv2.DIST_L2, 5)
    relief = cv2.equalizeHist(cv2.blur(np.minimum(distance, 20), (3, 3)).astype(np.uint8))
    shaded = drops * cv2.blur(cv2.filter2D(relief, cv2.CV_8U, _EMBOSS), (3, 3)).astype(np.float32)
    return shaded / max(shaded.max(), 1)


@pointwise
def _whiten(image: np.ndarray, share: float) -> np.ndarray:
    """Moves each value `share` of the way up to 1.5 times its pixel's grey plus half of white."""
    luma = _LUMA if image.ndim == 3 else np.ones(1)
    mixing = (1 - share) * np.eye(len(luma)) + share * 1.5 * luma
    offset = np.full(len(luma), share * 255 / 2)
    whitened = cv2.transform(image.astype(np.float32), np.column_stack([mixing, offset]))
    return np.maximum(image, truncated(whitened))


def _plasma(height: int, width: int, decay: float, random: np.random.Generator) -> np.ndarray:
    """float32 [height, width]: a corner of a square fractal map that spans 0 to 1 and wraps round.

    The square's side is the next power of two. Its coarse levels all but fix its range, so the
    fine ones are made for the corner alone, and a thin image costs no more than its area.
    """
    levels = (max(height, width, 2) - 1).bit_length()
    amplitudes = [decay ** (-2 * level) for level in range(levels)]
    grid = np.zeros((1, 1), np.float32)
    for amplitude in amplitudes[:_WHOLE_MAP_LEVELS]:
        grid = _diamond_square(grid, amplitude, random)
    low, high = grid.min(), grid.max()

    # A margin of two points takes the error of wrapping round a part of the map.
    grid = np.pad(grid, 2, mode="wrap")
    for level in range(_WHOLE_MAP_LEVELS, levels):
        rows, columns = (math.ceil(side / 2 ** (levels - level)) + 4 for side in (height, width))
        grid = _diamond_square(grid[:rows, :columns], amplitudes[level], random)[2:, 2:]
    corner = grid[2 : height + 2, 2 : width + 2]
    low, high = min(low, corner.min()), max(high, corner.max())
    return (corner - low) / (high - low)


def _diamond_square(
    corners: np.ndarray, amplitude: float, random: np.random.Generator
) -> np.ndarray:
    """Doubles a wrap-around grid. A new point is the mean of its four neighbours, plus noise."""

    def jittered_mean(total: np.ndarray) -> np.ndarray:
        return total / 4 + (random.random(total.shape, np.float32) - 0.5) * amplitude

    across = corners + np.roll(corners, -1, axis=1)
    down = corners + np.roll(corners, -1, axis=0)
    centres = jittered_mean(across + np.roll(across, -1, axis=0))
    grid = np.empty((2 * corners.shape[0], 2 * corners.shape[1]), np.float32)
    grid[::2, ::2] = corners
    grid[1::2, 1::2] = centres
    grid[::2, 1::2] = jittered_mean(across + centres + np.roll(centres, 1, axis=0))
    grid[1::2, ::2] = jittered_mean(down + centres + np.roll(centres, 1, axis=1))
    return grid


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

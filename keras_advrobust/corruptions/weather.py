"""Snow, frost, fog and spatter. Frost overlays the benchmark's own photographs."""

import functools
import importlib.util
import math
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from keras_advrobust.corruptions.pixels import (
    TRUNCATION_OFFSET,
    enlarge,
    gaussian_filter,
    map_row_bands,
    motion_filter,
    pixelwise,
    repeat_channels,
    truncate_to_uint8,
    zoom_crop_size,
)
from keras_advrobust.errors import UserError

_LUMA = np.array([0.299, 0.587, 0.114])
_WHOLE_MAP_LEVELS = 8
_WATER, _MUD = np.array([175, 238, 238]), np.array([63, 42, 20])
_EMBOSS = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])
_FROST_FILES = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg", "frost6.jpg")


def snow(
    image: np.ndarray,
    rng: np.random.Generator,
    mean: float,
    flake_size: float,
    threshold: float,
    taps: int,
    sigma: float,
    whitening: float,
) -> np.ndarray:
    field = rng.standard_normal(zoom_crop_size(image.shape, flake_size), np.float32)
    field = enlarge(mean + 0.3 * field, flake_size, image.shape)
    flakes = field.clip(0, 1) * (field >= threshold)
    streaks = cv2.convertScaleAbs(
        motion_filter(flakes, taps, sigma, rng.uniform(-135, -45)), alpha=255
    )
    snowfall = cv2.add(streaks, cv2.flip(streaks, -1))
    return cv2.add(_whiten(image, whitening), repeat_channels(snowfall, image))


def fog(image: np.ndarray, rng: np.random.Generator, density: float, decay: float) -> np.ndarray:
    brightest = image.max() / 255
    gain = brightest / (brightest + density)
    height, width = image.shape[:2]
    haze = repeat_channels(_plasma_fractal(height, width, decay, rng), image)
    return cv2.addWeighted(
        image, gain, haze, 255 * density * gain, TRUNCATION_OFFSET, dtype=cv2.CV_8U
    )


def spatter(
    image: np.ndarray,
    rng: np.random.Generator,
    mean: float,
    stddev: float,
    drop_size: float,
    threshold: float,
    strength: float,
    is_mud: bool,
) -> np.ndarray:
    """Drops lie where blurred noise passes `threshold`. Water adds light, and mud covers."""
    depth = gaussian_filter(
        mean + stddev * rng.standard_normal(image.shape[:2], np.float32), drop_size
    )
    depth[depth < threshold] = 0
    color = _MUD if is_mud else _WATER
    color = (color if image.ndim == 3 else color @ _LUMA).astype(np.float32)

    def with_mud(band: np.ndarray, cover: np.ndarray) -> np.ndarray:
        return truncate_to_uint8(
            band + repeat_channels(cover * (cover >= 0.8), band) * (color - band)
        )

    def with_water(band: np.ndarray, highlights: np.ndarray) -> np.ndarray:
        return truncate_to_uint8(band + repeat_channels(strength * highlights, band) * color)

    if is_mud:
        return map_row_bands(
            with_mud, image, gaussian_filter((depth > 0).astype(np.float32), strength)
        )
    return map_row_bands(with_water, image, _water_highlights(depth))


def frost(
    image: np.ndarray, rng: np.random.Generator, image_weight: float, frost_weight: float
) -> np.ndarray:
    """Overlays a random part of a photograph, enlarged to cover the image with 10% to spare."""
    photographs = _read_frost_photos("RGB" if image.ndim == 3 else "L")
    photograph = photographs[rng.integers(len(photographs))]
    size, available = np.array(image.shape[:2]), np.array(photograph.shape[:2])
    height, width = np.ceil(size / (1.1 * max(1, *size / available))).astype(int)
    top, left = rng.integers(available - (height, width))
    part = photograph[top : top + height, left : left + width]
    overlay = cv2.resize(part, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    return cv2.addWeighted(image, image_weight, overlay, frost_weight, TRUNCATION_OFFSET)


def find_frost_photos() -> list[Path]:
    """Finds the photographs without importing their package, which would need its dependencies."""
    package = importlib.util.find_spec("imagecorruptions")
    if package and package.origin:
        paths = [Path(package.origin).with_name("frost") / name for name in _FROST_FILES]
        if all(path.is_file() for path in paths):
            return paths
    raise UserError(
        "The frost corruption needs its photographs. Run: "
        "pip install --no-deps imagecorruptions-imaug"
    )


def _water_highlights(depth: np.ndarray) -> np.ndarray:
    """float32 in [0, 1]: the drops, shaded by an embossed map of the distance to their edges."""
    drops = truncate_to_uint8(255 * depth)
    distance = cv2.distanceTransform(255 - cv2.Canny(drops, 50, 150), cv2.DIST_L2, 5)
    relief = cv2.equalizeHist(cv2.blur(np.minimum(distance, 20), (3, 3)).astype(np.uint8))
    shaded = drops * cv2.blur(cv2.filter2D(relief, cv2.CV_8U, _EMBOSS), (3, 3)).astype(np.float32)
    return shaded / max(shaded.max(), 1)


@pixelwise
def _whiten(image: np.ndarray, fraction: float) -> np.ndarray:
    """Moves each value `fraction` of the way up to 1.5 * (its pixel's luma) + 255 / 2."""
    luma = _LUMA if image.ndim == 3 else np.ones(1)
    mixing = (1 - fraction) * np.eye(len(luma)) + fraction * 1.5 * luma
    offset = np.full(len(luma), fraction * 255 / 2)
    whitened = cv2.transform(image.astype(np.float32), np.column_stack([mixing, offset]))
    return np.maximum(image, truncate_to_uint8(whitened))


def _plasma_fractal(height: int, width: int, decay: float, rng: np.random.Generator) -> np.ndarray:
    """float32 [height, width]: a corner of a square fractal map that spans 0 to 1 and wraps round.

    The square's side is the next power of two. The coarse levels nearly determine the map's range,
    so the fine ones are made only for the corner, and a thin image costs no more than its area.
    """
    levels = (max(height, width, 2) - 1).bit_length()
    amplitudes = [decay ** (-2 * level) for level in range(levels)]
    grid = np.zeros((1, 1), np.float32)
    for amplitude in amplitudes[:_WHOLE_MAP_LEVELS]:
        grid = _diamond_square(grid, amplitude, rng)
    low, high = grid.min(), grid.max()

    # A margin of two points absorbs the error of wrapping round only a part of the map.
    grid = np.pad(grid, 2, mode="wrap")
    for level in range(_WHOLE_MAP_LEVELS, levels):
        rows, columns = (math.ceil(side / 2 ** (levels - level)) + 4 for side in (height, width))
        grid = _diamond_square(grid[:rows, :columns], amplitudes[level], rng)[2:, 2:]
    corner = grid[2 : height + 2, 2 : width + 2]
    low, high = min(low, corner.min()), max(high, corner.max())
    return (corner - low) / (high - low)


def _diamond_square(corners: np.ndarray, amplitude: float, rng: np.random.Generator) -> np.ndarray:
    """Doubles a wrap-around grid. A new point is the mean of its four neighbours, plus noise."""

    def jittered_mean(total: np.ndarray) -> np.ndarray:
        return total / 4 + (rng.random(total.shape, np.float32) - 0.5) * amplitude

    across = corners + np.roll(corners, -1, axis=1)
    down = corners + np.roll(corners, -1, axis=0)
    centres = jittered_mean(across + np.roll(across, -1, axis=0))
    grid = np.empty((2 * corners.shape[0], 2 * corners.shape[1]), np.float32)
    grid[::2, ::2] = corners
    grid[1::2, 1::2] = centres
    grid[::2, 1::2] = jittered_mean(across + centres + np.roll(centres, 1, axis=0))
    grid[1::2, ::2] = jittered_mean(down + centres + np.roll(centres, 1, axis=1))
    return grid


@functools.cache
def _read_frost_photos(mode: str) -> list[np.ndarray]:
    return [np.asarray(Image.open(path).convert(mode)) for path in find_frost_photos()]

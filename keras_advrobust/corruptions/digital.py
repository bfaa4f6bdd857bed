"""Brightness, contrast, saturation, elastic transform, pixelation and JPEG compression."""

import functools
import math
from collections.abc import Callable

import cv2
import numpy as np
from PIL import Image

from keras_advrobust.corruptions.pixels import (
    map_row_bands,
    pixelwise,
    repeat_channels,
    truncate_to_uint8,
)

_PIXEL_VALUES = np.arange(256)
_NOISE_GRID_SIDE = 256
_LONGEST_SIDE = 32766  # OpenCV's limit for `remap`; JPEG's is twice that
_OVERLAP = 4096  # a whole number of JPEG blocks, and far beyond any elastic shift


@pixelwise
def brightness(image: np.ndarray, _: np.random.Generator, lift: float) -> np.ndarray:
    """Adds `lift` to V in HSV."""
    value = functools.reduce(np.maximum, cv2.split(image))
    index = np.left_shift(repeat_channels(value, image), 8, dtype=np.uint16)
    index |= image
    return _brightness_table(lift).take(index)


def contrast(image: np.ndarray, _: np.random.Generator, factor: float) -> np.ndarray:
    means = np.array(cv2.mean(image)[: 3 if image.ndim == 3 else 1])
    table = (_PIXEL_VALUES[:, None, None] - means) * factor + means
    return cv2.LUT(image, table.astype(np.uint8))


@pixelwise
def saturate(image: np.ndarray, _: np.random.Generator, factor: float, lift: float) -> np.ndarray:
    """Scales S in HSV, and adds `lift` to it. A grey image has none to change."""
    if image.ndim == 2:
        return image.copy()
    hsv = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., 1] = np.minimum(factor * hsv[..., 1] + lift, 1)
    return truncate_to_uint8(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


def elastic_transform(image: np.ndarray, rng: np.random.Generator, strength: float) -> np.ndarray:
    height, width = image.shape[:2]
    shifts = [_smooth_noise(height, width, 0.005 * height * strength, rng) for _ in "xy"]
    reach = math.ceil(max(shifts[1].max(), -shifts[1].min())) + 1
    return map_row_bands(functools.partial(_map_tiles, _displace), image, *shifts, margin=reach)


def pixelate(image: np.ndarray, _: np.random.Generator, factor: float) -> np.ndarray:
    picture = Image.fromarray(image)
    width, height = (max(1, int(side * factor)) for side in picture.size)
    small = picture.resize((width, height), Image.Resampling.BOX)
    return np.array(small.resize(picture.size, Image.Resampling.NEAREST))


def jpeg_compression(image: np.ndarray, _: np.random.Generator, quality: int) -> np.ndarray:
    def round_trip(pixels: np.ndarray) -> np.ndarray:
        options = [cv2.IMWRITE_JPEG_QUALITY, quality]
        _, encoded = cv2.imencode(".jpg", _swap_red_and_blue(pixels), options)
        decoded = cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED)
        assert decoded is not None
        return _swap_red_and_blue(decoded)

    return _map_tiles(round_trip, image)


def _swap_red_and_blue(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.ndim == 3 else image


@functools.cache
def _brightness_table(lift: float) -> np.ndarray:
    """uint8 [256, 256]: a channel's new value, indexed by the pixel's V and the old value."""
    values = _PIXEL_VALUES[:, None]
    fraction_of_value = np.divide(
        _PIXEL_VALUES, values, out=np.ones((256, 256)), where=values > _PIXEL_VALUES
    )
    return (fraction_of_value * np.minimum(values + 255 * lift, 255)).astype(np.uint8)


def _smooth_noise(height: int, width: int, bound: float, rng: np.random.Generator) -> np.ndarray:
    """float32 [height, width]: uniform noise within `bound`, blurred by 1% of each side.

    The blur leaves no fine detail, so the noise is drawn on a coarse grid, where each point has
    the variance of the mean of the pixels that it covers.
    """
    rows, columns = min(height, _NOISE_GRID_SIDE), min(width, _NOISE_GRID_SIDE)
    bound *= math.sqrt(rows * columns / (height * width))
    noise = (rng.random((rows, columns), np.float32) - 0.5) * (2 * bound)
    across, down = (
        cv2.getGaussianKernel(2 * int(0.03 * side + 0.5) + 1, 0.01 * side)
        for side in (columns, rows)
    )
    smooth = cv2.sepFilter2D(noise, -1, across, down, borderType=cv2.BORDER_REFLECT)
    return cv2.resize(smooth, (width, height), interpolation=cv2.INTER_CUBIC)


def _displace(image: np.ndarray, right: np.ndarray, down: np.ndarray) -> np.ndarray:
    rows, columns = (np.arange(side, dtype=np.float32) for side in image.shape[:2])
    sources = columns + right, rows[:, None] + down
    values = image.astype(np.float32)
    return truncate_to_uint8(
        cv2.remap(values, *sources, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    )


def _map_tiles(operation: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Applies a local operation to [H, W, ...] arrays, in overlapping tiles if a side is long."""
    sides = arrays[0].shape[:2]
    if max(sides) <= _LONGEST_SIDE:
        return operation(*arrays)
    axis = int(np.argmax(sides))
    cut = max(sides) // (2 * _OVERLAP) * _OVERLAP
    first = _map_tiles(operation, *(np.split(x, [cut + _OVERLAP], axis)[0] for x in arrays))
    second = _map_tiles(operation, *(np.split(x, [cut - _OVERLAP], axis)[1] for x in arrays))
    return np.concatenate(
        [np.split(first, [cut], axis)[0], np.split(second, [_OVERLAP], axis)[1]], axis
    )

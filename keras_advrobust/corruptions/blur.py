"""Defocus, glass, motion, zoom and Gaussian blur."""

import cv2
import numpy as np

from keras_advrobust.corruptions.pixels import (
    TRUNCATION_OFFSET,
    enlarge,
    gaussian_filter,
    map_row_bands,
    motion_filter,
    truncate_to_uint8,
    zoom_crop_size,
)


def defocus_blur(
    image: np.ndarray, _: np.random.Generator, radius: int, softness: float
) -> np.ndarray:
    # From radius 8 the disk touches the grid's edge, where softening reflects it and so adds a
    # little weight. That is part of the benchmark.
    half = max(radius, 8)
    rows, columns = np.ogrid[-half : half + 1, -half : half + 1]
    disk = rows**2 + columns**2 <= radius**2
    window = 3 if radius <= 8 else 5
    kernel = cv2.GaussianBlur(disk / disk.sum(), (window, window), softness)
    used = kernel.any(axis=0)
    return cv2.filter2D(image, -1, kernel[used][:, used], delta=TRUNCATION_OFFSET)


def glass_blur(
    image: np.ndarray, rng: np.random.Generator, sigma: float, reach: int, passes: int
) -> np.ndarray:
    height, width = image.shape[:2]
    pixels = gaussian_blur(image, rng, sigma).reshape(height * width, -1)
    sources = _shuffle_pixels(height, width, reach, rng)
    for _ in range(passes - 1):
        sources = _take(sources, _shuffle_pixels(height, width, reach, rng))
    return gaussian_blur(_take(pixels, sources).reshape(image.shape), rng, sigma)


def motion_blur(image: np.ndarray, rng: np.random.Generator, taps: int, sigma: float) -> np.ndarray:
    degrees = rng.uniform(-45, 45)
    return map_row_bands(
        lambda band: truncate_to_uint8(motion_filter(band, taps, sigma, degrees)),
        image,
        margin=taps,
    )


def zoom_blur(image: np.ndarray, _: np.random.Generator, step: float, zooms: int) -> np.ndarray:
    """Averages the image, counted twice, with its zooms by 1 + step, 1 + 2 * step, ..."""
    total = 2 * image.astype(np.uint16)
    for factor in np.arange(1, 2, step)[1 : zooms + 1]:
        height, width = zoom_crop_size(image.shape, factor)
        top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
        total += enlarge(image[top : top + height, left : left + width], factor, image.shape)
    return (total // (zooms + 2)).astype(np.uint8)


def gaussian_blur(image: np.ndarray, _: np.random.Generator, sigma: float) -> np.ndarray:
    return map_row_bands(
        lambda band: truncate_to_uint8(gaussian_filter(band, sigma)), image, margin=round(4 * sigma)
    )


def _shuffle_pixels(height: int, width: int, reach: int, rng: np.random.Generator) -> np.ndarray:
    """One pass of glass blur: [height * width], the flat index that each pixel's value came from.

    By definition the pixels inside a margin take turns, from last to first, each copying a random
    neighbour. One that copies a later pixel gets that pixel's copy, so the copies form chains.
    """
    chain_end = np.arange(height * width, dtype=np.int32)
    neighbour = chain_end.copy()
    inside = neighbour.reshape(height, width)[
        reach + 1 : height - reach + 1, reach + 1 : width - reach + 1
    ]
    shifts = np.arange(-reach, reach, dtype=np.int32)
    offsets = np.add.outer(shifts * width, shifts)
    inside += map_row_bands(
        offsets.take, rng.integers(offsets.size, size=inside.shape, dtype=np.uint16)
    )
    np.maximum(neighbour, chain_end, out=chain_end)
    while not np.array_equal(further := _take(chain_end, chain_end), chain_end):
        chain_end = further
    return _take(neighbour, chain_end)


def _take(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`values[indices]`, without NumPy's 64-bit copy of all the indices."""
    return map_row_bands(lambda band: values.take(band[:, 0], axis=0), indices[:, None])

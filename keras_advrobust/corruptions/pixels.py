"""Operations that several corruptions share, on images of shape [H, W] or [H, W, 3]."""

import functools
import math
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

# The benchmark truncates to uint8 and OpenCV rounds. Adding this first makes OpenCV truncate,
# and keeps a whole number whole in spite of float32 error.
TRUNCATION_OFFSET = -0.499
_BAND_PIXELS = 4_000_000


def map_row_bands(
    operation: Callable[..., np.ndarray], *arrays: np.ndarray, margin: int = 0
) -> np.ndarray:
    """Applies an operation to [H, W, ...] arrays a band of rows at a time, to save memory.

    A row of the result may depend on the `margin` rows to either side.
    """
    height, width = arrays[0].shape[:2]
    if height * width <= _BAND_PIXELS:
        return operation(*arrays)
    # Noise takes four values from each 64-bit word. With a multiple of four rows, the bands get
    # the same random values as the whole image would.
    rows = 4 * math.ceil(max(_BAND_PIXELS / width, margin) / 4)
    for top in range(0, height, rows):
        start = max(0, top - margin)
        band = operation(*(array[start : top + rows + margin] for array in arrays))
        if top == 0:
            result = np.empty((height, *band.shape[1:]), band.dtype)
        result[top : top + rows] = band[top - start :][:rows]
    return result


def pixelwise(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Decorates a function that treats each pixel independently, so that it runs in bands."""

    @functools.wraps(function)
    def banded(image: np.ndarray, *arguments: Any, **settings: Any) -> np.ndarray:
        return map_row_bands(lambda band: function(band, *arguments, **settings), image)

    return banded


def repeat_channels(plane: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Repeats `plane` [H, W] to the shape of `image`. NumPy broadcasts over 3 channels slowly."""
    return plane if image.ndim == 2 else cv2.merge([plane] * 3)


def zoom_crop_size(shape: tuple[int, ...], factor: float) -> tuple[int, int]:
    """The height and width of the part that fills an image after a zoom by `factor`."""
    return math.ceil(shape[0] / factor), math.ceil(shape[1] / factor)


def enlarge(image: np.ndarray, factor: float, shape: tuple[int, ...]) -> np.ndarray:
    """The top left `shape` of a bilinear enlargement that maps corner pixels to corner pixels."""
    row_step, column_step = (
        (side - 1) / max(round(side * factor) - 1, 1) for side in image.shape[:2]
    )
    return cv2.warpAffine(
        image,
        np.array([[column_step, 0, 0], [0, row_step, 0]]),
        (shape[1], shape[0]),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


def gaussian_filter(image: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian blur that repeats the edges. Returns float32."""
    kernel = cv2.getGaussianKernel(2 * round(4 * sigma) + 1, sigma, cv2.CV_32F)
    return cv2.sepFilter2D(image, cv2.CV_32F, kernel, kernel, borderType=cv2.BORDER_REPLICATE)


def motion_filter(image: np.ndarray, taps: int, sigma: float, degrees: float) -> np.ndarray:
    """Blurs along a one-sided line with Gaussian weights, repeating the edges. Returns float32."""
    distances = np.arange(taps)
    weights = np.exp(-0.5 * (distances / sigma) ** 2)
    angle = math.radians(degrees)
    corners = taps + np.rint(np.outer(distances, [math.sin(angle), math.cos(angle)])).astype(int)
    padded = cv2.copyMakeBorder(image, taps, taps, taps, taps, cv2.BORDER_REPLICATE)
    padded = padded.astype(np.float32)
    height, width = image.shape[:2]
    total = np.zeros(image.shape, np.float32)
    for (top, left), weight in zip(corners, weights / weights.sum(), strict=True):
        cv2.scaleAdd(padded[top : top + height, left : left + width], weight, total, dst=total)
    return total


def truncate_to_uint8(values: np.ndarray) -> np.ndarray:
    """Rounds non-negative float32 pixel values down, and clips them at 255."""
    return cv2.convertScaleAbs(values, beta=TRUNCATION_OFFSET)

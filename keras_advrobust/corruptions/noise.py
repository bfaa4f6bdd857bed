"""Gaussian, shot, impulse and speckle noise, sampled quickly from tables of quantiles."""

import functools
import statistics

import numpy as np
import scipy.special

from keras_advrobust.corruptions.pixels import pixelwise

_UINT16_VALUES = 1 << 16
_SHOT_BITS = 12  # keeps a table for all 256 levels within the CPU's cache


@pixelwise
def gaussian_noise(image: np.ndarray, rng: np.random.Generator, stddev: float) -> np.ndarray:
    noisy = _gaussian_quantiles(stddev).take(_uniform_uint16(image, rng))
    noisy += image
    return noisy.clip(0, 255, out=noisy).astype(np.uint8)


@pixelwise
def shot_noise(image: np.ndarray, rng: np.random.Generator, photons: int) -> np.ndarray:
    """Poisson noise, where a white pixel receives `photons` photons on average."""
    index = np.left_shift(image, _SHOT_BITS, dtype=np.int32)
    index |= _uniform_uint16(image, rng) >> (16 - _SHOT_BITS)
    return _shot_quantiles(photons).take(index)


@pixelwise
def impulse_noise(image: np.ndarray, rng: np.random.Generator, fraction: float) -> np.ndarray:
    """Sets a fraction of the channel values to 0 or 255."""
    uniform = _uniform_uint16(image, rng)
    kept = uniform >= round(fraction * _UINT16_VALUES)
    white = uniform < round(fraction * _UINT16_VALUES / 2)
    return image * kept + white * np.uint8(255)


@pixelwise
def speckle_noise(image: np.ndarray, rng: np.random.Generator, stddev: float) -> np.ndarray:
    """Gaussian noise in proportion to each value."""
    gains = _normal_quantiles().take(_uniform_uint16(image, rng)) * stddev + 1
    return (gains * image).clip(0, 255).astype(np.uint8)


def _uniform_uint16(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    words = rng.bit_generator.random_raw((image.size + 3) // 4)
    return words.view(np.uint16)[: image.size].reshape(image.shape)


def _quantiles(cumulative: np.ndarray, count: int) -> np.ndarray:
    """`count` equally likely outcomes, from the cumulative probabilities of 0, 1, 2, ..."""
    return np.searchsorted(cumulative, (np.arange(count) + 0.5) / count)


@functools.cache
def _gaussian_quantiles(stddev: float) -> np.ndarray:
    """int16 [_UINT16_VALUES]: the noise in pixel values, floored and clipped to [-255, 255]."""
    normal = statistics.NormalDist(sigma=255 * stddev)
    cumulative = np.array([normal.cdf(level + 1) for level in range(-255, 255)])
    return (_quantiles(cumulative, _UINT16_VALUES) - 255).astype(np.int16)


@functools.cache
def _normal_quantiles() -> np.ndarray:
    """float32 [_UINT16_VALUES], of the standard normal distribution."""
    return scipy.special.ndtri((np.arange(_UINT16_VALUES) + 0.5) / _UINT16_VALUES).astype(
        np.float32
    )


@functools.cache
def _shot_quantiles(photons: int) -> np.ndarray:
    """uint8 [256, 2 ** _SHOT_BITS]: the noisy values for each clean pixel value."""
    rows = []
    for mean in np.linspace(0, photons, 256):
        poisson = np.cumprod([np.exp(-mean), *(mean / np.arange(1, photons))])
        rows.append(_quantiles(poisson.cumsum(), 1 << _SHOT_BITS) * 255 // photons)
    return np.array(rows, np.uint8)

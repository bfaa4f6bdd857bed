"""Noise, drawn by looking up uniform bits in a table of quantiles."""

import functools
import statistics

import numpy as np
import scipy.special

from keras_advrobust.corruptions.pixels import pointwise

_DRAWS = 1 << 16
_SHOT_BITS = 12  # keeps a table for all 256 levels within the CPU's cache


@pointwise
def gaussian_noise(image: np.ndarray, random: np.random.Generator, deviation: float) -> np.ndarray:
    noisy = _gaussian_quantiles(deviation).take(_uniform_uint16(image, random))
    noisy += image
    return noisy.clip(0, 255, out=noisy).astype(np.uint8)


@pointwise
def shot_noise(image: np.ndarray, random: np.random.Generator, photons: int) -> np.ndarray:
    """Counts photons, of which white has `photons` on average."""
    index = np.left_shift(image, _SHOT_BITS, dtype=np.int32)
    index |= _uniform_uint16(image, random) >> (16 - _SHOT_BITS)
    return _shot_quantiles(photons).take(index)


@pointwise
def impulse_noise(image: np.ndarray, random: np.random.Generator, share: float) -> np.ndarray:
    """Sets a share of the channel values to 0 or 255."""
    draws = _uniform_uint16(image, random)
    kept = draws >= round(share * _DRAWS)
    white = draws < round(share * _DRAWS / 2)
    return image * kept + white * np.uint8(255)


@pointwise
def speckle_noise(image: np.ndarray, random: np.random.Generator, deviation: float) -> np.ndarray:
    """Gaussian noise in proportion to each value."""
    gains = _normal_quantiles().take(_uniform_uint16(image, random)) * deviation + 1
    return (gains * image).clip(0, 255).astype(np.uint8)


def _uniform_uint16(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    words = random.bit_generator.random_raw((image.size + 3) // 4)
    return words.view(np.uint16)[: image.size].reshape(image.shape)


def _quantiles(cumulative: np.ndarray, count: int) -> np.ndarray:
    """`count` equally likely outcomes, given the chance that the outcome is at most 0, 1, ..."""
    return np.searchsorted(cumulative, (np.arange(count) + 0.5) / count)


@functools.cache
def _gaussian_quantiles(deviation: float) -> np.ndarray:
    """int16 [_DRAWS]: the noise in levels, rounded down and kept within -255 to 255."""
    normal = statistics.NormalDist(sigma=255 * deviation)
    cumulative = np.array([normal.cdf(level + 1) for level in range(-255, 255)])
    return (_quantiles(cumulative, _DRAWS) - 255).astype(np.int16)


@functools.cache
def _normal_quantiles() -> np.ndarray:
    """float32 [_DRAWS], of the standard normal distribution."""
    return scipy.special.ndtri((np.arange(_DRAWS) + 0.5) / _DRAWS).astype(np.float32)


@functools.cache
def _shot_quantiles(photons: int) -> np.ndarray:
    """uint8 [256, 2 ** _SHOT_BITS]: the noisy levels for each clean level."""
    rows = []
    for mean in np.linspace(0, photons, 256):
        poisson = np.cumprod([np.exp(-mean), *(mean / np.arange(1, photons))])
        rows.append(_quantiles(poisson.cumsum(), 1 << _SHOT_BITS) * 255 // photons)
    return np.array(rows, np.uint8)

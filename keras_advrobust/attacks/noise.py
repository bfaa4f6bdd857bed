"""Random starts and proposals."""

from collections.abc import Iterable

import numpy as np


def uniform_noise(random: np.random.Generator, shape: Iterable[int]) -> np.ndarray:
    """float32 in [-1, 1)."""
    return 2 * random.random(tuple(shape), np.float32) - 1


def random_signs(random: np.random.Generator, shape: Iterable[int]) -> np.ndarray:
    """float32, each -1 or 1."""
    return np.copysign(np.float32(1), uniform_noise(random, shape))

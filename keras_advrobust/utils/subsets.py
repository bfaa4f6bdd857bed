"""Random subsets that are the same in every run, as ascending indices."""

import hashlib
from collections.abc import Sequence

import numpy as np


def subset_by_position(total: int, count: int) -> list[int]:
    """Up to `count` of `total` items. The choice changes when an item is added."""
    return sorted(np.random.RandomState(0).permutation(total)[:count].tolist())


def subset_by_key(keys: Sequence[str], count: int) -> list[int]:
    """Up to `count` items, chosen by a hash of their keys, so that their order does not matter."""
    hashes = [hashlib.sha256(hashlib.sha256(key.encode()).digest()).digest() for key in keys]
    return sorted(sorted(range(len(keys)), key=hashes.__getitem__)[:count])

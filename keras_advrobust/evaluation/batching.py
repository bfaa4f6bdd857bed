"""Batch sizes for scoring. Memory grows with a batch's pixels, and no result depends on them."""

import math
from collections.abc import Sequence


def images_per_batch(image_size: Sequence[int], max_pixels: int, max_images: int) -> int:
    """As many as both limits allow, and at least one."""
    return max(1, min(max_pixels // math.prod(image_size), max_images))

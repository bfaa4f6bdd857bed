"""Sizes micro-batches by the GPU's memory."""

import math

from keras_advrobust import distributed
from keras_advrobust.distributed import cards
from keras_advrobust.settings import height_and_width, require_positive

_USABLE_SHARE = 0.9  # the rest is for CUDA, NCCL and fragmentation
_RESERVED_GIGABYTES = 3.0  # weights, optimizer, weight average and the input batch


def fit_to_memory(
    *,
    float32: tuple[float, float],
    bfloat16: tuple[float, float],
    measured_size: int | tuple[int, int],
    without_gpu: int,
    image_size: int | tuple[int, int],
    precision: str = "float32",
    recompute: bool = False,
    factor: float = 1.0,
) -> int:
    """The most images that a step can hold at once on the smallest GPU of any worker.

    Args:
        float32: The GB that each image adds to a step, without and with recomputation.
        bfloat16: Likewise, and for float16 too.
        measured_size: The image size for which those figures hold.
        without_gpu: The result on a CPU or a TPU.
        factor: How many times as much memory this run's method or network needs.
    """
    require_positive("MEMORY_FACTOR", factor)
    pixels, measured = (math.prod(height_and_width(size)) for size in (image_size, measured_size))
    figures = float32 if precision == "float32" else bfloat16
    per_image = figures[bool(recompute)] * factor * pixels / measured
    size = without_gpu
    if memory := cards.gpu_memory():
        size = max(int((_USABLE_SHARE * memory / 1e9 - _RESERVED_GIGABYTES) / per_image), 1)
    return min(distributed.from_each_worker(size))

"""Slices corrupted as the published benchmark does it: in 8-bit RGB at their own size."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from keras_advrobust.classification.data.loading import OpenedInput, open_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.data.slice_set import Sample, SliceSet
from keras_advrobust.corruptions import corrupt
from keras_advrobust.exam import Cell
from keras_advrobust.prefetch import map_ahead


def corrupted_slices(
    slices: SliceSet, keys: Sequence[str], cell: Cell, ahead: int
) -> Iterator[np.ndarray]:
    """float32 [height, width, 3] for each slice in order, with about `ahead` in the making."""
    preprocessing = slices.preprocessing

    def load(file: list[tuple[Sample, str]]) -> np.ndarray:
        samples = [sample for sample, _ in file]
        pixels = [
            corrupt(image, str(cell.corruption), cell.severity, cell.seed(key))
            for image, (_, key) in zip(_own_pixels(samples, preprocessing), file, strict=True)
        ]
        return OpenedInput(samples[0].path, Preprocessing.from_pixels, pixels).images(preprocessing)

    pairs = zip(slices.samples, keys, strict=True)
    files = [list(group) for _, group in itertools.groupby(pairs, lambda pair: pair[0].path)]
    return itertools.chain.from_iterable(map_ahead(load, files, ahead * len(files) // len(slices)))


class _WithoutResizing(Preprocessing):
    def from_intensities(self, intensities: tf.Tensor) -> tf.Tensor:
        return intensities


def _own_pixels(samples: Sequence[Sample], preprocessing: Preprocessing) -> np.ndarray:
    """uint8 [samples, any height, any width, 3], for samples of one file."""
    opened = open_input(samples[0].path, preprocessing, [])
    by_number = dict(zip(opened.slice_numbers, opened.slices, strict=True))
    chosen = dataclasses.replace(opened, slices=[by_number[s.slice_number] for s in samples])
    if chosen.converter is Preprocessing.from_intensities:
        intensities = np.stack(chosen.slices)
    else:
        intensities = chosen.images(_WithoutResizing(**vars(preprocessing)))
    pixels = np.round(255 * intensities.clip(0, 1)).astype(np.uint8)
    return np.broadcast_to(pixels, (*pixels.shape[:-1], 3))

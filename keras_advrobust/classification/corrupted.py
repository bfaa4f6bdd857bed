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
from keras_advrobust.evaluation.batching import pixels_in
from keras_advrobust.exam import Cell
from keras_advrobust.prefetch import map_ahead

_SLICE_PIXELS = 512**2  # of nearly every CT scanner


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
    loaded = map_ahead(load, files, ahead * len(files) // len(slices), _pixels_to_read)
    return itertools.chain.from_iterable(loaded)


def _pixels_to_read(file: list[tuple[Sample, str]]) -> int:
    """A volume is read whole, and has at least the slices up to its last one in use."""
    last, _ = file[-1]
    return max(pixels_in(last.path), last.slice_number * _SLICE_PIXELS)


class _ToEightBits(Preprocessing):
    """Gives uint8 at the image's own size."""

    def from_pixels(self, pixels: tf.Tensor) -> tf.Tensor:
        return pixels

    def from_intensities(self, intensities: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.round(255 * tf.clip_by_value(intensities, 0, 1)), tf.uint8)


def _own_pixels(samples: Sequence[Sample], preprocessing: Preprocessing) -> np.ndarray:
    """uint8 [samples, any height, any width, 3], for samples of one file."""
    opened = open_input(samples[0].path, preprocessing, [])
    by_number = dict(zip(opened.slice_numbers, opened.slices, strict=True))
    chosen = dataclasses.replace(opened, slices=[by_number[s.slice_number] for s in samples])
    eight_bits = _ToEightBits(**vars(preprocessing))
    if chosen.converter is Preprocessing.from_intensities:
        pixels = eight_bits.from_intensities(np.stack(chosen.slices)).numpy()
    else:
        pixels = chosen.images(eight_bits)
    return np.broadcast_to(pixels, (*pixels.shape[:-1], 3))

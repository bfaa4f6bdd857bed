"""Reads the files to be classified while the network runs, and packs them into batches."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from keras_advrobust.classification.data.inputs import INPUT_KINDS, is_volume
from keras_advrobust.classification.data.loading import open_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.errors import UserError
from keras_advrobust.evaluation.batching import pixels_in
from keras_advrobust.interfaces import Prediction
from keras_advrobust.prediction.streams import in_background, or_failure
from keras_advrobust.prediction.video import is_video
from keras_advrobust.prefetch import map_ahead
from keras_advrobust.terminal import warn_of


@dataclasses.dataclass
class Loaded:
    path: Path
    images: np.ndarray  # float32 [slices, height, width, 3] in [0, 1]
    slice_numbers: Sequence[int] | None  # of a volume


def file_batches(
    paths: Sequence[Path], preprocessing: Preprocessing, slices: int
) -> Iterator[list[Loaded | Prediction]]:
    """Whole inputs in order, enough to make `slices`. A bad file comes as its failed prediction."""
    return in_background(_pack(_load_all(paths, preprocessing), slices))


def _load_all(paths: Sequence[Path], preprocessing: Preprocessing) -> Iterator[Loaded | Prediction]:
    load = functools.partial(or_failure, functools.partial(_load, preprocessing))
    # Telling a volume may mean opening the file. If that fails, loading will say so.
    for are_volumes, group in itertools.groupby(paths, lambda p: or_failure(is_volume, p) is True):
        if are_volumes:  # one on each thread would take gigabytes
            yield from map(load, group)
        else:
            yield from map_ahead(load, group, ahead=1, pixels=pixels_in)


def _load(preprocessing: Preprocessing, path: Path) -> Loaded:
    if is_video(path):
        raise UserError(f"{path} is a video. A CT classifier takes {INPUT_KINDS}.")
    with warn_of() as problems:
        opened = open_input(path, preprocessing, problems)
    numbers = opened.slice_numbers if is_volume(path) else None
    return Loaded(path, opened.images(preprocessing), numbers)


def _pack(items: Iterator[Loaded | Prediction], slices: int) -> Iterator[list[Loaded | Prediction]]:
    batch, count = [], 0
    for item in items:
        batch.append(item)
        count += len(item.images) if isinstance(item, Loaded) else 0
        if count >= slices:
            yield batch
            batch, count = [], 0
    if batch:
        yield batch

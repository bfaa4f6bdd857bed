"""Draws a few slices of each class, as the network sees them."""

import collections
import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from keras_advrobust.classification.data.layouts import read_index
from keras_advrobust.classification.data.loading import fit_to_images, load_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.errors import UserError
from keras_advrobust.utils.fonts import text_picture

_SAMPLES = 6  # for each class


def draw_samples(
    data: Path, preprocessing: Preprocessing, images: Path | None = None
) -> Iterator[tuple[str, Image.Image]]:
    """Names and labelled pictures. A volume shows the middle one of its selected slices."""
    entries = read_index(data, images, None, [])
    preprocessing = fit_to_images(preprocessing, [entry.path for entry in entries], [])
    by_label = collections.defaultdict(list)
    for index, entry in enumerate(entries):
        by_label[entry.label].append(index)
    for label, indices in by_label.items():
        for index in indices[:: 1 + (len(indices) - 1) // _SAMPLES]:
            with contextlib.suppress(UserError):  # the summary names what cannot be read
                slices = load_input(entries[index].path, preprocessing)
                picture = Image.fromarray(np.round(255 * slices[len(slices) // 2]).astype(np.uint8))
                picture.paste(text_picture(label, 11, "yellow", "black"), (2, 2))
                yield f"{index}-{entries[index].path.stem[:100]}", picture

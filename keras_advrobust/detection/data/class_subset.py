"""Narrows a data set to some of its classes."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.errors import UserError, did_you_mean, first_few


def select_classes(dataset: DetectionSet, names: str | Sequence[str]) -> DetectionSet:
    """The same images with only the named classes, which keep their ids and their order."""
    wanted = [str(name) for name in (names if isinstance(names, list | tuple) else [names])]
    known = list(dataset.classes.values())
    for name in wanted:
        if name not in known:
            hint = did_you_mean(name, known) or f" It has {first_few(known, 10)}."
            raise UserError(f"CLASSES: {dataset.origin} has no class '{name}'.{hint}")
    is_kept = np.isin(known, wanted)
    images = [image.keep(is_kept[image.classes]) for image in dataset.images]
    if all(image.crowd.all() for image in images):
        raise UserError(f"CLASSES: {dataset.origin} has no boxes of {wanted}.")
    classes = {key: name for key, name in dataset.classes.items() if name in wanted}
    return dataclasses.replace(dataset, images=images).with_classes(classes)


def without_empty_images(dataset: DetectionSet) -> DetectionSet:
    indices = [index for index, image in enumerate(dataset.images) if len(image.boxes)]
    return dataset.subset(indices, dataset.origin)

"""Finds the classes that a detector and a test set have in common."""

import numpy as np

from keras_advrobust.detection.coco_classes import VOC_NAMES
from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.errors import UserError

_SYNONYMS = VOC_NAMES | {voc: coco for coco, voc in VOC_NAMES.items()}


def shared_classes(
    dataset: DetectionSet, classes: dict[int, str]
) -> tuple[DetectionSet, list[int]]:
    """The set with only those of a model's `classes` that it has too, and their output channels.

    The classes keep the model's ids and take the set's spelling.
    """
    declared = set(dataset.classes.values())
    taken = declared & set(classes.values())
    spelling = {name.casefold(): name for name in sorted(declared - taken)}
    known = {name.casefold() for name in classes.values()}

    def respelt(name: str) -> str:
        folded = name.casefold()
        if name in taken:
            return name
        if folded not in spelling and _SYNONYMS.get(folded) not in known:
            folded = _SYNONYMS.get(folded, folded)
        return spelling.pop(folded, name)

    dataset = dataset.with_classes({key: respelt(name) for key, name in classes.items()})
    # Unnamed classes are matched by id, which only their boxes show.
    with_boxes = set(np.concatenate([image.classes for image in dataset.images]).tolist())
    if not with_boxes:
        raise UserError(f"{dataset.origin} has no boxes to score. Give labelled data.")
    entries = list(dataset.classes.items())
    channels = [i for i, (_, name) in enumerate(entries) if name in declared or i in with_boxes]
    return dataset.with_classes(dict(entries[index] for index in channels)), channels

"""Runs every check on a detection data set, and counts and draws it, for check_data."""

import collections
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_advrobust.detection.data.datasets import read_split
from keras_advrobust.detection.data.layouts import Layout, find_layout
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.detection.data.splits import check_splits, find_unlisted_images
from keras_advrobust.detection.drawing import draw_detections
from keras_advrobust.io.images import decode_image
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.split_names import UNSPLIT
from keras_advrobust.utils.files import AnyPath

_SAMPLES = 12  # for each split


@dataclasses.dataclass
class Inspection:
    layout: Layout
    splits: dict[str, DetectionSet]
    problems: list[Problem]

    def summary(self) -> dict[str, Any]:
        """The counts of what training would use, over all splits and for each."""
        counts = {name: dataset.class_counts() for name, dataset in self.splits.items()}
        classes: collections.Counter[str] = collections.Counter()
        for each in counts.values():
            classes.update(each)
        images = [image for dataset in self.splits.values() for image in dataset.images]
        origins = {name: dataset.origin for name, dataset in self.splits.items()}
        return {
            "format": self.layout.format,
            "layout": self.layout.describe(origins),
            "images": len(images),
            "boxes": classes.total(),
            "crowd_boxes": sum(int(image.crowd.sum()) for image in images),
            "empty_images": sum(bool(image.crowd.all()) for image in images),
            "classes": dict(classes),
            "splits": {
                name: {
                    "images": len(dataset),
                    "boxes": sum(counts[name].values()),
                    "classes": counts[name],
                    "labels": dataset.origin,
                }
                for name, dataset in self.splits.items()
            },
        }

    def samples(self) -> Iterator[tuple[str, Image.Image]]:
        """Yields a name and a picture with its boxes for a few images of each split."""
        fatal = {item for problem in self.problems if problem.is_fatal for item in problem.items}
        for split, dataset in self.splits.items():
            chosen = [i for i in _choose_samples(dataset) if dataset.images[i].name not in fatal]
            classes = list(dataset.classes.items())
            for position, encoded in dataset.source.subset(chosen).read() if chosen else ():
                index = chosen[int(position)]
                image = dataset.images[index]
                boxes = [
                    {
                        "box": box.tolist(),
                        "class_id": classes[label][0],
                        "class_name": classes[label][1] + " (crowd)" * bool(crowd),
                    }
                    for box, label, crowd in zip(
                        image.boxes, image.classes, image.crowd, strict=True
                    )
                ]
                picture = draw_detections(decode_image(encoded).numpy(), boxes)
                yield f"{split}-{index}-{Path(image.file_name).stem[:100]}", picture


def inspect_dataset(
    data: AnyPath | str, split: str | None = None, images: AnyPath | None = None
) -> Inspection:
    """Reads every label and decodes every image, of one split or of all."""
    layout = find_layout(data, images)
    is_whole = split is None or (split == UNSPLIT and len(layout.splits) > 1)
    if is_whole:
        splits = {name: layout.read(name) for name in layout.split_names}
    else:
        splits = {str(split): read_split(layout, split, validate=False)}
    problems = [p for each in splits.values() for p in (*each.problems, *each.decoding_problems())]
    problems += check_splits(splits) + (find_unlisted_images(splits.values()) if is_whole else [])
    return Inspection(layout, splits, problems)


def _choose_samples(dataset: DetectionSet) -> list[int]:
    """An image for each of the rarest classes, and the rest from all over the set."""
    example = {
        label: i for i, image in enumerate(dataset.images) for label in image.classes.tolist()
    }
    counts = list(dataset.class_counts().values())
    rare = [example[label] for label in sorted(example, key=counts.__getitem__)[: _SAMPLES // 2]]
    evenly_spaced = np.linspace(0, len(dataset) - 1, _SAMPLES - len(rare)).astype(int).tolist()
    return sorted({*rare, *evenly_spaced})

"""A detection data set in memory, the same whatever format it came from."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from keras_advrobust.detection.data.problems import Problem, tell, unreadable
from keras_advrobust.detection.data.sources import ImageSource
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.reading.images import DAMAGED, decode_image, refusal_in
from keras_advrobust.terminal import log, track


@dataclasses.dataclass(frozen=True, slots=True)
class LabelledImage:
    name: str
    key: str  # see `input_keys`
    boxes: np.ndarray  # float32 [N, 4], (ymin, xmin, ymax, xmax) in the upright image's pixels
    classes: np.ndarray  # int32 [N], indices into the set's classes
    crowd: np.ndarray  # bool [N]; left out of training, and neither hit nor miss in evaluation
    areas: np.ndarray  # float32 [N] in pixels, for COCO's size ranges
    size: tuple[int, int] = (0, 0)  # the upright image's height and width
    file_name: str = ""  # without its folder
    fingerprint: str = ""  # the same for copies under any name, and seldom for others

    def keep(self, rows: np.ndarray) -> "LabelledImage":
        fields = self.boxes, self.classes, self.crowd, self.areas
        boxes, classes, crowd, areas = (field[rows] for field in fields)
        about = self.size, self.file_name, self.fingerprint
        return LabelledImage(self.name, self.key, boxes, classes, crowd, areas, *about)


@dataclasses.dataclass(frozen=True)
class DetectionSet:
    origin: str  # for messages
    classes: dict[int, str]  # the data's own ids and names, in the order of the class indices
    images: list[LabelledImage]
    source: ImageSource
    problems: tuple[Problem, ...] = ()  # what reading left out or changed

    def __len__(self) -> int:
        return len(self.images)

    def subset(self, indices: Sequence[int], origin: str) -> "DetectionSet":
        """The images at the ascending `indices`."""
        images = [self.images[index] for index in indices]
        return DetectionSet(origin, self.classes, images, self.source.subset(indices))

    def with_classes(self, classes: dict[int, str]) -> "DetectionSet":
        """Renumbers the boxes to a model's classes, by name. Others are left out, and told."""
        index_of = {name.casefold(): index for index, name in enumerate(classes.values())}
        index_of |= {str(key): index for index, key in enumerate(classes) if _unnamed(self.classes)}
        index_of |= {name: index for index, name in enumerate(classes.values())}
        if _unnamed(classes):
            names = [str(key) if str(key) in index_of else n for key, n in self.classes.items()]
        else:
            names = list(self.classes.values())
        mapping = np.array(
            [index_of.get(name, index_of.get(name.casefold(), -1)) for name in names], np.int32
        )
        counts = self.class_counts()
        unknown = [n for n, index in zip(counts, mapping, strict=True) if index < 0 and counts[n]]
        lost = sum(counts[name] for name in unknown)
        if unknown and lost == sum(counts.values()):
            raise UserError(
                f"No class of {self.origin} ({first_few(unknown)}) is among the model's "
                f"({first_few(list(classes.values()))}). Classes are matched by name."
            )
        if unknown:
            log.warning(
                f"{self.origin}: left out {lost} boxes of classes that the model does not have: "
                f"{first_few(unknown, 10)}."
            )
        if mapping.tolist() == list(range(len(mapping))):
            return dataclasses.replace(self, classes=classes)
        renumbered = (dataclasses.replace(i, classes=mapping[i.classes]) for i in self.images)
        images = [image.keep(image.classes >= 0) for image in renumbered]
        return dataclasses.replace(self, classes=classes, images=images)

    def class_counts(self) -> dict[str, int]:
        """The boxes of each class that training would use."""
        classes = np.concatenate([image.classes for image in self.images])
        crowd = np.concatenate([image.crowd for image in self.images])
        counts = np.bincount(classes[~crowd], minlength=len(self.classes)).tolist()
        return dict(zip(self.classes.values(), counts, strict=True))

    def decoding_problems(self) -> list[Problem]:
        """Decodes every image, and names those that fail."""

        def decode(index: tf.Tensor, encoded: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return index, tf.size(decode_image(encoded))

        decoded = self.source.read().map(decode, tf.data.AUTOTUNE).ignore_errors()
        good = {int(index) for index, _ in track(decoded, "Decoding images", len(self))}
        bad = [index for index in range(len(self)) if index not in good]
        reasons = dict.fromkeys(bad, DAMAGED)
        if bad:
            for position, encoded in self.source.subset(bad).read().ignore_errors():
                try:
                    decode_image(encoded)
                except tf.errors.InvalidArgumentError as error:
                    reasons[bad[int(position)]] = refusal_in(error) or DAMAGED
        failures = collections.defaultdict(list)
        for index, reason in reasons.items():
            failures[reason].append(self.images[index].name)
        return unreadable(self.origin, failures)

    @contextlib.contextmanager
    def naming_unreadable_images(self) -> Iterator[None]:
        """Turns an input pipeline's failure on this set into a message that names the file."""
        try:
            yield
        except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError):
            tell(self.decoding_problems())
            raise


Readers = dict[str, Callable[[], DetectionSet]]
"""A reader for each split. The images are not touched until one is called."""


def _unnamed(classes: dict[int, str]) -> bool:
    """Records without class text, and imported checkpoints, use their ids as names."""
    return all(name == str(key) for key, name in classes.items())

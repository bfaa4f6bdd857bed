"""A detection data set in memory, in any format: its labels, and where its images are."""

import collections
import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from keras_advrobust.errors import UserError, did_you_mean, first_few
from keras_advrobust.io.damage import decoding_error
from keras_advrobust.io.input_keys import Keys
from keras_advrobust.io.names import match_names
from keras_advrobust.io.problems import Problem, report_problems, unreadable_problems
from keras_advrobust.utils.prefetch import parallel_map
from keras_advrobust.utils.terminal import track

_SHUFFLE_BLOCK = 2048  # encoded images
_OPEN_SHARDS = 16
_DECODED_AHEAD = 8  # images
_VANISHED = "can no longer be opened. Restore it."


@dataclasses.dataclass(frozen=True, slots=True)
class LabelledImage:
    name: str
    key: str  # `Keys.named`
    boxes: np.ndarray  # float32 [N, 4], (ymin, xmin, ymax, xmax) in the upright image's pixels
    classes: np.ndarray  # int32 [N], indices into the set's classes
    crowd: np.ndarray  # bool [N]; such boxes are ignored in training and in evaluation
    areas: np.ndarray  # float32 [N] in pixels, for COCO's size ranges
    size: tuple[int, int] = (0, 0)  # the upright image's height and width
    file_name: str = ""  # without its folder
    content_key: str = ""  # `Keys.content`

    @property
    def keys(self) -> Keys:
        return Keys(self.content_key, self.key)

    def keep(self, rows: np.ndarray) -> "LabelledImage":
        """A copy with only the boxes that `rows` selects."""
        fields = self.boxes, self.classes, self.crowd, self.areas
        boxes, classes, crowd, areas = (field[rows] for field in fields)
        about = self.size, self.file_name, self.content_key
        return LabelledImage(self.name, self.key, boxes, classes, crowd, areas, *about)


@dataclasses.dataclass(frozen=True)
class DetectionSet:
    """One split of a data set. `source` streams the pixels of `images`."""

    origin: str  # for messages
    classes: dict[int, str]  # the data's own ids and names, in the order of the class indices
    images: list[LabelledImage]
    source: "ImageSource"
    problems: tuple[Problem, ...] = ()  # what reading left out or changed

    def __len__(self) -> int:
        return len(self.images)

    def subset(self, indices: Sequence[int], origin: str) -> "DetectionSet":
        """The images at the ascending `indices`."""
        images = [self.images[index] for index in indices]
        return DetectionSet(
            origin, self.classes, images, self.source.subset(indices), self.problems
        )

    def with_warnings(self, problems: Sequence[Problem]) -> "DetectionSet":
        """Reports further problems, and returns a copy that includes them."""
        report_problems(problems)
        return dataclasses.replace(self, problems=(*self.problems, *problems))

    def with_classes(self, classes: dict[int, str]) -> "DetectionSet":
        """Relabels the boxes with a model's classes, by name. Drops the others with a warning."""
        if classes == self.classes:
            return self
        problems = []
        if _should_match_by_id(self.classes, classes, self.origin):
            index_of_id = {key: index for index, key in enumerate(classes)}
            indices = [index_of_id.get(key, -1) for key in self.classes]
            text = (
                f"{self.origin}: it or the model has no class names, so classes are matched by id"
            )
            problems.append(Problem(text))
        else:
            matches = match_names(self.classes.values(), list(classes.values()), str.casefold)
            indices = [max(matches[name], default=-1) for name in self.classes.values()]
            if _are_ids(self.classes) and any(
                classes.get(k, n) != n for k, n in self.classes.items()
            ):
                text = f"{self.origin}: class numbers are matched as names, and not as ids"
                problems.append(Problem(text))
        mapping = np.array(indices, np.int32)
        counts = self.class_counts()
        unknown = [n for n, index in zip(counts, mapping, strict=True) if index < 0 and counts[n]]
        lost = sum(counts[name] for name in unknown)
        if unknown and lost == sum(counts.values()):
            raise UserError(
                f"No class of {self.origin} ({first_few(unknown)}) is among the model's "
                f"({first_few(list(classes.values()))}). Classes are matched by name."
            )
        if unknown:
            text = f"{self.origin}: left out {lost} boxes of classes that the model does not have"
            problems.append(Problem(f"{text}: {first_few(unknown, 10)}"))
        images = self.images
        if indices != list(range(len(indices))):
            renumbered = (dataclasses.replace(i, classes=mapping[i.classes]) for i in images)
            images = [image.keep(image.classes >= 0) for image in renumbered]
        return dataclasses.replace(self, classes=classes, images=images).with_warnings(problems)

    def class_counts(self) -> dict[str, int]:
        """The boxes of each class that training would use."""
        classes = np.concatenate([image.classes for image in self.images])
        crowd = np.concatenate([image.crowd for image in self.images])
        counts = np.bincount(classes[~crowd], minlength=len(self.classes)).tolist()
        return dict(zip(self.classes.values(), counts, strict=True))

    def without_damaged_images(self) -> "DetectionSet":
        """Decodes every image. Those that fail are left out, and added to the problems."""
        encoded = self.source.read().ignore_errors().as_numpy_iterator()
        checked = parallel_map(
            lambda item: (item[0], decoding_error(item[1])),
            encoded,
            _DECODED_AHEAD,
            pixels=lambda item: math.prod(self.images[item[0]].size),
        )
        reasons = dict(track(checked, "Decoding images", len(self)))
        failures, good = collections.defaultdict(list), []
        for index, image in enumerate(self.images):
            if reason := reasons.get(index, _VANISHED):
                failures[reason].append(image.name)
            else:
                good.append(index)
        problems = *self.problems, *unreadable_problems(self.origin, failures)
        return dataclasses.replace(self.subset(good, self.origin), problems=problems)

    def decoding_problems(self) -> list[Problem]:
        return list(self.without_damaged_images().problems[len(self.problems) :])

    @contextlib.contextmanager
    def explain_read_errors(self) -> Iterator[None]:
        """Turns an input pipeline's failure on this set into a message that names the file."""
        try:
            yield
        except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError):
            report_problems(self.decoding_problems())
            raise


def select_classes(dataset: DetectionSet, names: str | Sequence[str]) -> DetectionSet:
    """The same images with only the named classes, which keep their ids and their order."""
    wanted = [str(name) for name in (names if isinstance(names, list | tuple) else [names])]
    known = list(dataset.classes.values())
    for name in wanted:
        if name not in known:
            hint = did_you_mean(name, known) or f" It has {first_few(known, 10)}."
            raise UserError(f"`classes`: {dataset.origin} has no class '{name}'.{hint}")
    is_kept = np.isin(known, wanted)
    images = [image.keep(is_kept[image.classes]) for image in dataset.images]
    if all(image.crowd.all() for image in images):
        raise UserError(f"`classes`: {dataset.origin} has no boxes of {wanted}.")
    classes = {key: name for key, name in dataset.classes.items() if name in wanted}
    return dataclasses.replace(dataset, images=images).with_classes(classes)


def without_empty_images(dataset: DetectionSet) -> DetectionSet:
    indices = [index for index, image in enumerate(dataset.images) if len(image.boxes)]
    return dataset.subset(indices, dataset.origin)


def concatenate(datasets: Sequence[DetectionSet], origin: str) -> DetectionSet:
    """Joins several splits into one data set. Their classes are matched by name."""
    if len(datasets) == 1:
        return datasets[0]
    classes = dict(sorted((key, name) for name, key in joint_class_ids(datasets).items()))
    parts = [dataset.with_classes(classes) for dataset in datasets]
    images = [image for part in parts for image in part.images]
    source = ChainedSource([(part.source, len(part)) for part in parts])
    problems = tuple(problem for part in parts for problem in part.problems)
    return DetectionSet(origin, classes, images, source, problems)


def joint_class_ids(datasets: Iterable[DetectionSet]) -> dict[str, int]:
    """One id for each class name. A format without ids numbers each split's classes apart."""
    ids: dict[str, int] = {}
    for dataset in datasets:
        for own, name in dataset.classes.items():
            if name not in ids:
                ids[name] = max(ids.values()) + 1 if own in ids.values() else own
    return ids


class ImageSource(Protocol):
    """Streams a data set's encoded images, which are too large to keep in memory."""

    def read(self, seed: tf.Tensor | None = None, skip: int | tf.Tensor = 0) -> tf.data.Dataset:
        """One pass of (image index, encoded image), without its first `skip` items.

        It is shuffled by the stateless `seed`, or in the data set's order without one.
        """

    def subset(self, indices: Sequence[int]) -> "ImageSource": ...


@dataclasses.dataclass(frozen=True)
class FileSource:
    paths: Sequence[str]

    def read(self, seed: tf.Tensor | None = None, skip: int | tf.Tensor = 0) -> tf.data.Dataset:
        paths = tf.constant(self._encoded_paths)
        return tf.data.Dataset.from_tensor_slices(_permutation(len(self.paths), seed)[skip:]).map(
            lambda index: (index, tf.io.read_file(paths[index])), tf.data.AUTOTUNE
        )

    def subset(self, indices: Sequence[int]) -> "FileSource":
        return FileSource([self.paths[index] for index in indices])

    @functools.cached_property
    def _encoded_paths(self) -> np.ndarray:
        """An array, which TensorFlow converts far faster than a list. A name need not be UTF-8."""
        return np.array([os.fsencode(path) for path in self.paths], object)


@dataclasses.dataclass(frozen=True)
class RecordSource:
    shards: Sequence[str]
    compression: str
    shard_starts: np.ndarray  # the number of records before each shard
    index_of_record: np.ndarray  # each record's image index, or -1 if it is not in the set

    def read(self, seed: tf.Tensor | None = None, skip: int | tf.Tensor = 0) -> tf.data.Dataset:
        def open_shard(shard: tf.Tensor) -> tf.data.Dataset:
            records = tf.data.TFRecordDataset(tf.gather(self.shards, shard), self.compression)
            return records.enumerate(tf.gather(self.shard_starts, shard))

        def parse(number: tf.Tensor, record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            feature = {"image/encoded": tf.io.FixedLenFeature([], tf.string)}
            encoded = tf.io.parse_single_example(record, feature)["image/encoded"]
            return tf.gather(self.index_of_record, number), encoded

        def shuffle(number: tf.Tensor, block: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
            order = _permutation(tf.size(block[0], tf.int64), tf.random.fold_in(seed, -1 - number))
            return tuple(tf.gather(column, order) for column in block)

        shards = tf.data.Dataset.from_tensor_slices(_permutation(len(self.shards), seed))
        images = shards.interleave(open_shard, 1 if seed is None else _OPEN_SHARDS).map(parse)
        images = images.filter(lambda index, _: index >= 0)
        if seed is not None:
            # Dataset.shuffle mixes in TensorFlow's global seed, and fails on a tensor if that is 0.
            blocks = images.batch(_SHUFFLE_BLOCK).enumerate().map(shuffle).prefetch(1)
            images = blocks.unbatch()
        return images.skip(tf.cast(skip, tf.int64))

    def subset(self, indices: Sequence[int]) -> "RecordSource":
        records = np.flatnonzero(self.index_of_record >= 0)[list(indices)]
        index_of_record = np.full_like(self.index_of_record, -1)
        index_of_record[records] = np.arange(len(records))
        return dataclasses.replace(self, index_of_record=index_of_record)


@dataclasses.dataclass(frozen=True)
class ChainedSource:
    """Several sources, one after another. Each is shuffled by itself."""

    parts: Sequence[tuple[ImageSource, int]]  # each with its number of images

    def read(self, seed: tf.Tensor | None = None, skip: int | tf.Tensor = 0) -> tf.data.Dataset:
        datasets, start = [], 0
        for source, size in self.parts:
            datasets.append(source.read(seed).map(lambda i, data, start=start: (start + i, data)))
            start += size
        return functools.reduce(tf.data.Dataset.concatenate, datasets).skip(tf.cast(skip, tf.int64))

    def subset(self, indices: Sequence[int]) -> "ChainedSource":
        parts, start = [], 0
        for source, size in self.parts:
            if own := [index - start for index in indices if 0 <= index - start < size]:
                parts.append((source.subset(own), len(own)))
            start += size
        return ChainedSource(parts)


def _permutation(count: int | tf.Tensor, seed: tf.Tensor | None) -> tf.Tensor:
    order = tf.range(count, dtype=tf.int64)
    return order if seed is None else tf.random.experimental.stateless_shuffle(order, seed)


def _are_ids(classes: dict[int, str]) -> bool:
    """Whether each class's name is just its id."""
    return all(name == str(key) for key, name in classes.items())


def _should_match_by_id(own: dict[int, str], model: dict[int, str], origin: str) -> bool:
    """TFRecords without class text, and imported checkpoints, have only their ids for names."""
    for unnamed, other in (own, model), (model, own):
        if not _are_ids(unnamed):
            continue
        if not any(name.isdecimal() for name in other.values()):
            return True
        ids_fit = set(unnamed) == set(other) and not _are_ids(other)
        if ids_fit and not set(unnamed.values()) <= set(other.values()):
            raise UserError(
                f"The classes of {origin} ({first_few(list(own.values()))}) have the same ids as "
                f"the model's ({first_few(list(model.values()))}), but only some of their names. "
                "Digits could mean either. Give the classes the same names in both."
            )
    return False

"""Opens the right split of a data set for training, validation or evaluation."""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_advrobust.detection.data.dataset import DetectionSet, summarize
from keras_advrobust.detection.data.layouts import WHOLE, Readers, find_splits, split_of
from keras_advrobust.errors import UserError
from keras_advrobust.terminal import log

_HELD_OUT_SHARE = 0.15
_HELD_OUT_LIMIT = 5000


def open_for_training(
    data: Path, val_data: Path | None = None, images: Path | None = None
) -> tuple[DetectionSet, DetectionSet]:
    """The training and validation sets, with the training set's classes.

    Without a validation split, a fixed part of the training set is held out. A test split is
    never used in its place.
    """
    readers = find_splits(data, images)
    training = _told(_training_reader(readers, data)())
    if not any(training.class_counts().values()):
        raise UserError(f"{training.origin} has no boxes to train on.")
    if val_data is not None:
        # `images` is the training images' folder, which may or may not hold these too.
        try:
            validation = _pick(find_splits(val_data), "val", val_data)()
        except UserError:
            if images is None:
                raise
            validation = _pick(find_splits(val_data, images), "val", val_data)()
    elif "train" in readers and "val" in readers:
        validation = readers["val"]()
    else:
        training, validation = _hold_out(training)
        log.info(f"Holding out {len(validation)} images for validation: {data} has no such split.")
    validation = _told(validation).with_classes(training.classes)
    if not any(validation.class_counts().values()):
        raise UserError(f"{validation.origin} has no boxes to validate on. Give --val_data.")
    return training, validation


def open_for_evaluation(
    data: Path, split: str | None = None, images: Path | None = None, trained_on: str | None = None
) -> DetectionSet:
    """The named split. By default the test split, or else the validation one, or the whole set.

    `trained_on` is the fingerprint of a set that training split for itself. Of that set, the
    default is the held-out part, so that no model is scored on its training images unasked.
    """
    readers = find_splits(data, images)
    if split is None:
        named = [readers[name] for name in ("test", "val") if name in readers]
        dataset = _told((named[0] if named else _training_reader(readers, data))())
        if dataset.fingerprint() != trained_on:
            return dataset
        log.info(f"Using the held-out part of {dataset.origin}: the model trained on the rest.")
        return _hold_out(dataset)[1]
    name = split_of(split)
    if name in readers and (name == split or name != WHOLE):
        return _told(readers[name]())
    if name in ("train", "val"):
        return _hold_out(_told(_training_reader(readers, data)()))[name == "val"]
    raise UserError(f"{data} has no split '{split}', only: {', '.join(readers)}.")


def check_data(data: Path, split: str | None = None, images: Path | None = None) -> dict[str, Any]:
    """Reads every label and decodes every image, and returns counts and problems."""
    if split is not None:
        splits = {split: open_for_evaluation(data, split, images)}
    else:
        readers = find_splits(data, images)
        if "train" in readers:
            readers.pop("trainval", None)
        splits = {name: read() for name, read in readers.items()}
    for dataset in splits.values():
        dataset.check_images_decode()
    return summarize(splits)


def _training_reader(readers: Readers, data: Path) -> Callable[[], DetectionSet]:
    if "train" not in readers and "trainval" in readers:
        return readers["trainval"]
    return _pick(readers, "train", data)


def _pick(readers: Readers, split: str, data: Path) -> Callable[[], DetectionSet]:
    """The reader of `split`, or the only one there is."""
    if split in readers:
        return readers[split]
    if len(readers) == 1:
        return next(iter(readers.values()))
    raise UserError(f"{data} has no {split} split, only {', '.join(readers)}.")


def _hold_out(dataset: DetectionSet) -> tuple[DetectionSet, DetectionSet]:
    """Splits by a hash of each image's name, so that neither seed nor location changes it."""
    if len(dataset) < 2:
        raise UserError(f"{dataset.origin} has one image, too few to split. Give --val_data.")

    def key(index: int) -> bytes:
        return hashlib.sha256(Path(dataset.images[index].name).name.encode()).digest()

    order = sorted(range(len(dataset)), key=key)
    count = min(max(1, round(_HELD_OUT_SHARE * len(dataset))), _HELD_OUT_LIMIT)
    held_out = dataset.subset(sorted(order[:count]), f"the held-out part of {dataset.origin}")
    return (
        dataset.subset(sorted(order[count:]), dataset.origin),
        dataclasses.replace(held_out, held_out_from=dataset.fingerprint()),
    )


def _told(dataset: DetectionSet) -> DetectionSet:
    for note in dataset.notes:
        log.warning(note)
    return dataset

"""Opens the right split of a data set for training, validation or evaluation."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from keras_advrobust.detection.data.dataset import DetectionSet, summarize
from keras_advrobust.detection.data.layouts import Readers, find_splits
from keras_advrobust.detection.data.split_names import WHOLE, split_of
from keras_advrobust.errors import UserError
from keras_advrobust.input_keys import unseen_indices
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
    read_training = _training_reader(readers, data)
    if val_data is not None or ("train" in readers and "val" in readers):
        # The smaller set comes first, so that a fault in it shows at once.
        validation = _open_val_data(val_data, images) if val_data else readers["val"]()
        training = _told(read_training())
    else:
        training, validation = _hold_out(_told(read_training()))
    if not any(training.class_counts().values()):
        raise UserError(f"{training.origin} has no boxes to train on.")
    validation = _told(validation).with_classes(training.classes)
    if not any(validation.class_counts().values()):
        raise UserError(f"{validation.origin} has no boxes to validate on. Give --val_data.")
    return training, validation


def open_for_evaluation(
    data: Path,
    split: str | None = None,
    images: Path | None = None,
    trained_on: Collection[str] = (),
) -> DetectionSet:
    """The named split. By default the test split, or else the validation one, or the whole set.

    Images whose keys are in `trained_on` are left out, unless `split` is train or all.
    """
    readers = find_splits(data, images)
    name = split_of(split) if split else next((n for n in ("test", "val") if n in readers), None)
    if name is None:
        dataset = _told(_training_reader(readers, data)())
    elif name in readers and name != WHOLE:
        dataset = _told(readers[name]())
    elif split == WHOLE:
        dataset = _told(_pick(readers, WHOLE, data)())
    elif name in ("train", "val"):
        dataset = _hold_out(_told(_training_reader(readers, data)()))[name == "val"]
    else:
        raise UserError(f"{data} has no split '{split}', only: {', '.join(readers)}.")
    if name in ("train", "trainval", WHOLE) or not trained_on:
        return dataset
    keys = [image.key for image in dataset.images]
    return dataset.subset(unseen_indices(keys, trained_on, dataset.origin), dataset.origin)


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


def _open_val_data(val_data: Path, images: Path | None) -> DetectionSet:
    """`images` is the training images' folder, which may or may not hold these too."""
    try:
        return _pick(find_splits(val_data), "val", val_data)()
    except UserError:
        if images is None:
            raise
        return _pick(find_splits(val_data, images), "val", val_data)()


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
    raise UserError(f"{data} has no split '{split}', only: {', '.join(readers)}.")


def _hold_out(dataset: DetectionSet) -> tuple[DetectionSet, DetectionSet]:
    """Splits by the images' keys, so that neither seed nor location changes the result."""
    if len(dataset) < 2:
        raise UserError(f"{dataset.origin} has one image, too few to split. Give --val_data.")
    order = sorted(range(len(dataset)), key=lambda index: dataset.images[index].key)
    count = min(max(1, round(_HELD_OUT_SHARE * len(dataset))), _HELD_OUT_LIMIT)
    log.info(f"For want of a separate set, {count} images of {dataset.origin} serve to validate.")
    return (
        dataset.subset(sorted(order[count:]), dataset.origin),
        dataset.subset(sorted(order[:count]), f"the held-out part of {dataset.origin}"),
    )


def _told(dataset: DetectionSet) -> DetectionSet:
    for note in dataset.notes:
        log.warning(note)
    return dataset

"""Opens a detection data set for training or evaluation."""

import dataclasses
from collections.abc import Collection, Sequence

from keras_advrobust.detection.data.layouts import Layout, find_layout
from keras_advrobust.detection.data.samples import DetectionSet, concatenate
from keras_advrobust.detection.data.splits import check_splits, find_unlisted_images, hold_out
from keras_advrobust.errors import UserError
from keras_advrobust.io.damage import too_many_unreadable
from keras_advrobust.io.input_keys import unseen_indices
from keras_advrobust.io.problems import Problem, report_problems, unreadable_names
from keras_advrobust.io.split_names import UNSPLIT, guess_split
from keras_advrobust.utils.files import AnyPath
from keras_advrobust.utils.terminal import log


def open_for_training(
    data: AnyPath | str, val_data: AnyPath | str | None = None, images: AnyPath | None = None
) -> tuple[DetectionSet, DetectionSet]:
    """Reads and checks the training and validation sets. Both get the training set's classes.

    Problems are logged, and a fatal one raises UserError. A few unreadable images are left out.

    Args:
        data: A label file, a folder or an archive, or TFRecords in a bucket or by a pattern.
        val_data: A validation set to use instead of the val split. With neither, a fixed part of
            the training set is held out. The test split is never used.
        images: The image folder, if the images are not near the labels.
    """
    layout = _open_layout(data, images)
    training_split = layout.choose("train")
    if val_data is not None or {"train", "val"} <= layout.splits.keys():
        # The smaller set is read first, so that an error in it shows at once.
        validation = _validate(_read_val_data(val_data, images) if val_data else layout.read("val"))
        training = _validate(layout.read(training_split))
    else:
        training, validation = hold_out(_validate(layout.read(training_split)))
    if not any(training.class_counts().values()):
        raise UserError(f"{training.origin} has no boxes to train on.")
    report_problems(check_splits({"train": training, "val": validation}))
    if "test" not in layout.splits:  # its images are not read here, and would seem unlisted
        report_problems(find_unlisted_images([training, validation]))
    validation = validation.with_classes(training.classes)
    if not any(validation.class_counts().values()):
        raise UserError(f"{validation.origin} has no boxes to validate on. Give `val_data`.")
    return training, validation


def open_for_evaluation(
    data: AnyPath | str,
    split: str | None = None,
    images: AnyPath | None = None,
    trained_on: Collection[str] = (),
) -> DetectionSet:
    """Reads and checks one split: by default test, or else val, or else the whole set.

    Images whose keys are in `trained_on` are left out, unless `split` is train or all.
    """
    layout = _open_layout(data, images)
    split = split or next((name for name in ("test", "val") if name in layout.splits), None)
    dataset = read_split(layout, split)
    if (split and guess_split(split) in ("train", "trainval", UNSPLIT)) or not trained_on:
        return dataset
    unseen, problems = unseen_indices([x.keys for x in dataset.images], trained_on, dataset.origin)
    return dataset.subset(unseen, dataset.origin).with_warnings(problems)


def read_split(layout: Layout, split: str | None, validate: bool = True) -> DetectionSet:
    """Makes a missing train or val split as training does. None is all that training reads."""

    def read(name: str) -> DetectionSet:
        dataset = layout.read(name)
        return _validate(dataset) if validate else dataset

    if split is None:
        return read(layout.choose("train"))
    if split == UNSPLIT:
        names = layout.split_names
        disjoint = [name for name in names if name != "val" or "trainval" not in names]
        return concatenate([read(name) for name in disjoint], str(layout.data))
    name = guess_split(split)
    if name in layout.splits and name != UNSPLIT:
        return read(name)
    if name in ("train", "val"):
        return hold_out(read(layout.choose("train")))[name == "val"]
    raise layout.missing_split_error(split)


def _open_layout(data: AnyPath | str, images: AnyPath | None) -> Layout:
    layout = find_layout(data, images)
    log.info(layout.describe({name: layout.splits[name].origin for name in layout.split_names}))
    return layout


def _read_val_data(val_data: AnyPath | str, images: AnyPath | None) -> DetectionSet:
    """Looks for the images near the labels first, and then in the training set's `images`."""
    try:
        layout = _open_layout(val_data, None)
        return layout.read(layout.choose("val"))
    except UserError:
        if images is None:
            raise
        layout = _open_layout(val_data, images)
        return layout.read(layout.choose("val"))


def _validate(dataset: DetectionSet) -> DetectionSet:
    """Decodes every image, leaves out a few unreadable ones, and reports the set's problems."""
    total = len(dataset) + len(unreadable_names(dataset.problems))
    # Stop before the slow decoding if the labels already have a fatal problem.
    report_problems(x for x in _tolerate_few_unreadable(dataset.problems, total) if x.is_fatal)
    dataset = dataset.without_damaged_images()
    problems = _tolerate_few_unreadable(dataset.problems, total)
    return dataclasses.replace(dataset, problems=()).with_warnings(problems)


def _tolerate_few_unreadable(problems: Sequence[Problem], total: int) -> list[Problem]:
    """Makes unreadable images a warning, unless they are too many of the `total`."""
    if too_many_unreadable(len(unreadable_names(problems)), total):
        return list(problems)
    return [
        dataclasses.replace(each, text=f"{each.text}, which are left out", is_fatal=False)
        if each.is_unreadable
        else each
        for each in problems
    ]

"""Opens the right split of a data set for training, validation or evaluation."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence

from keras_advrobust.detection.data.layouts import find_splits
from keras_advrobust.detection.data.samples import DetectionSet, Readers
from keras_advrobust.detection.data.splits import compare_splits, copies, unlisted_images
from keras_advrobust.errors import UserError
from keras_advrobust.io.damage import are_too_many
from keras_advrobust.io.input_keys import unseen_indices
from keras_advrobust.io.problems import Problem, tell, unreadable_names
from keras_advrobust.io.split_names import WHOLE, split_of
from keras_advrobust.utils.files import AnyPath
from keras_advrobust.utils.terminal import log

_HELD_OUT_SHARE = 0.15
_HELD_OUT_LIMIT = 5000


def open_for_training(
    data: AnyPath | str, val_data: AnyPath | str | None = None, images: AnyPath | None = None
) -> tuple[DetectionSet, DetectionSet]:
    """The training and validation sets, with the training set's classes.

    Without a validation split, a fixed part of the training set is held out. A test split is
    never used in its place. Warns of what the checks find, and stops at what is fatal. A few
    unreadable images are left out, and named in the sets' `problems`.
    """
    readers = find_splits(data, images)
    read_training = _training_reader(readers, data)
    if val_data is not None or ("train" in readers and "val" in readers):
        # The smaller set comes first, so that a fault in it shows at once.
        validation = _usable(_open_val_data(val_data, images) if val_data else readers["val"]())
        training = _usable(read_training())
    else:
        training, validation = _hold_out(_usable(read_training()))
    if not any(training.class_counts().values()):
        raise UserError(f"{training.origin} has no boxes to train on.")
    tell(compare_splits({"train": training, "val": validation}))
    if "test" not in readers:  # whose images, unread, may share the folder
        tell(unlisted_images([training, validation]))
    validation = validation.with_classes(training.classes)
    if not any(validation.class_counts().values()):
        raise UserError(f"{validation.origin} has no boxes to validate on. Give --val_data.")
    return training, validation


def open_for_evaluation(
    data: AnyPath | str,
    split: str | None = None,
    images: AnyPath | None = None,
    trained_on: Collection[str] = (),
) -> DetectionSet:
    """The named split. By default the test split, or else the validation one, or the whole set.

    Images whose keys are in `trained_on` are left out, unless `split` is train or all.
    """
    readers = find_splits(data, images)
    split = split or next((name for name in ("test", "val") if name in readers), None)
    dataset = read_split(readers, split, data, _usable)
    if (split and split_of(split) in ("train", "trainval", WHOLE)) or not trained_on:
        return dataset
    keys, remarks = [image.keys for image in dataset.images], list[str]()
    unseen = unseen_indices(keys, trained_on, dataset.origin, remarks)
    return dataset.subset(unseen, dataset.origin).with_remarks(remarks)


def read_split(
    readers: Readers,
    split: str | None,
    data: AnyPath | str,
    check: Callable[[DetectionSet], DetectionSet] = lambda dataset: dataset,
) -> DetectionSet:
    """Makes a missing train or val split as training does. None is whatever training reads."""
    if split is None:
        return check(_training_reader(readers, data)())
    name = split_of(split)
    if name in readers and name != WHOLE:
        return check(readers[name]())
    if split == WHOLE:
        return check(_pick(readers, WHOLE, data)())
    if name in ("train", "val"):
        return _hold_out(check(_training_reader(readers, data)()))[name == "val"]
    raise UserError(f"{data} has no split '{split}', only: {', '.join(readers)}.")


def _open_val_data(val_data: AnyPath | str, images: AnyPath | None) -> DetectionSet:
    """`images` is the training images' folder, which may or may not hold these too."""
    try:
        return _pick(find_splits(val_data), "val", val_data)()
    except UserError:
        if images is None:
            raise
        return _pick(find_splits(val_data, images), "val", val_data)()


def _training_reader(readers: Readers, data: AnyPath | str) -> Callable[[], DetectionSet]:
    if "train" not in readers and "trainval" in readers:
        return readers["trainval"]
    return _pick(readers, "train", data)


def _pick(readers: Readers, split: str, data: AnyPath | str) -> Callable[[], DetectionSet]:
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
    held: set[int] = set()
    families = _families(dataset, order)
    for family in families:
        if len(held) + len(family) <= count:
            held.update(family)
    if not held:  # every family is too large
        smallest = min(families, key=len)
        held.update(smallest if len(families) > 1 else order[:count])
    log.info(
        f"For want of a separate set, {len(held)} images of {dataset.origin} serve to validate."
    )
    return (
        dataset.subset(sorted(set(order) - held), dataset.origin),
        dataset.subset(sorted(held), f"the held-out part of {dataset.origin}"),
    )


def _families(dataset: DetectionSet, order: list[int]) -> list[list[int]]:
    """Copies of a file belong together, as do Roboflow's augmented versions of a photo."""
    first_copy = {index: group[0][1] for group in copies([dataset]) for _, index in group}
    families = collections.defaultdict(list)
    for index in order:
        first = first_copy.get(index, index)
        photo, is_version, _ = dataset.images[first].file_name.partition(".rf.")
        families[photo if is_version else first].append(index)
    return list(families.values())


def _usable(dataset: DetectionSet) -> DetectionSet:
    """The set without its unreadable images, unless they are too many. Tells of each problem."""
    total = len(dataset) + len(unreadable_names(dataset.problems))
    tell(problem for problem in _excused(dataset.problems, total) if problem.is_fatal)
    dataset = dataset.without_damaged_images()
    problems = _excused(dataset.problems, total)
    return dataclasses.replace(dataset, problems=()).with_problems(problems)


def _excused(problems: Sequence[Problem], total: int) -> list[Problem]:
    if are_too_many(len(unreadable_names(problems)), total):
        return list(problems)
    return [
        dataclasses.replace(each, text=f"{each.text}, which are left out", is_fatal=False)
        if each.is_unreadable
        else each
        for each in problems
    ]

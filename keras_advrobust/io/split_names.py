"""Recognizes split names in file names, folder names and table cells."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import TypeVar

from keras_advrobust.io.names import alphanumeric_key

Named = TypeVar("Named", str, Path)

SPLITS = ("train", "val", "test")
UNSPLIT = "all"
"""The name of the only split of a data set that defines no splits."""

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "valset", "eval", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
    "trainval": "trainval",
}


def parse_split(name: str) -> str | None:
    """The one of `SPLITS` that the whole name stands for, such as val for "Validation"."""
    split = SPLIT_WORDS.get(alphanumeric_key(name))
    return split if split in SPLITS else None


def guess_split(name: str) -> str:
    """The split that a word in the name stands for, as in instances_val2017, or `UNSPLIT`."""
    words = re.findall("[a-z]+", name.lower())
    words += [word.lower() for word in re.findall("[A-Za-z][a-z]+", name)]  # as in TestImages
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), UNSPLIT)


def group_by_split(paths: Iterable[Named]) -> dict[str, list[Named]]:
    """Groups paths by `guess_split` of their last components."""
    groups: dict[str, list[Named]] = {}
    for path in paths:
        groups.setdefault(guess_split(PurePath(path).name), []).append(path)
    return groups


def group_label_files(paths: Iterable[Named]) -> dict[str, list[Named]]:
    """Like `group_by_split`, for files of which only some may name a split.

    Beside test.tfrecord, a.tfrecord is the training split, unless there is a train.tfrecord too.
    """
    groups = group_by_split(paths)
    if len(groups) > 1 and UNSPLIT in groups:
        groups.setdefault("train", groups.pop(UNSPLIT))
    return groups

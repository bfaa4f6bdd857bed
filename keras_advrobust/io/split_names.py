"""Tells a split by the name of its file, its folder or a table's cell."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import TypeVar

Named = TypeVar("Named", str, Path)

SPLITS = ("train", "val", "test")
WHOLE = "all"
"""The one split of a set that has none."""

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "valset", "eval", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
    "trainval": "trainval",
}


def simplified(name: str) -> str:
    """The name without its case, spaces and punctuation."""
    return "".join(character for character in name.casefold() if character.isalnum())


def split_named(name: str) -> str | None:
    """The one of `SPLITS` that the whole of `name` spells, if any."""
    split = SPLIT_WORDS.get(simplified(name))
    return split if split in SPLITS else None


def split_of(name: str) -> str:
    """The split that a name such as instances_val2017.json speaks of, or `WHOLE`."""
    words = re.findall("[a-z]+", name.lower())
    words += [word.lower() for word in re.findall("[A-Za-z][a-z]+", name)]  # as in TestImages
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), WHOLE)


def by_split(paths: Iterable[Named]) -> dict[str, list[Named]]:
    """Groups paths by the splits that their last parts speak of."""
    groups: dict[str, list[Named]] = {}
    for path in paths:
        groups.setdefault(split_of(PurePath(path).name), []).append(path)
    return groups


def label_files_by_split(paths: Iterable[Named]) -> dict[str, list[Named]]:
    """Beside files that name a split, those that name none are for training, unless others are."""
    groups = by_split(paths)
    if len(groups) > 1 and WHOLE in groups:
        groups.setdefault("train", groups.pop(WHOLE))
    return groups

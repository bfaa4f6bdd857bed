"""Tells a split by the name of its file or folder."""

import re

WHOLE = "all"
"""The one split of a set that has none."""

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    "trainval": "trainval",
}


def split_of(name: str) -> str:
    """The split that a name such as instances_val2017.json speaks of, or `WHOLE`."""
    words = re.findall("[a-z]+", name.lower())
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), WHOLE)

"""What a data set says about its inputs, before any of them is opened."""

import dataclasses
from pathlib import Path

SPLITS = ("train", "val", "test")
_SPLIT_SPELLINGS = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "valset"], "val"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """A labelled image, volume file or DICOM series folder."""

    path: Path
    label: str
    study: str
    patient: str | None = None
    split: str | None = None


def simplified(name: str) -> str:
    """The name without its case, spaces and punctuation."""
    return "".join(character for character in name.casefold() if character.isalnum())


def split_named(name: str) -> str | None:
    """The one of `SPLITS` that `name` spells, if any."""
    return _SPLIT_SPELLINGS.get(simplified(name))

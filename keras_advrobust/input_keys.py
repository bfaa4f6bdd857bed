"""Recognises the inputs that a model trained on, so that it is not scored on them unasked."""

import hashlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import BinaryIO

from keras_advrobust.errors import UserError
from keras_advrobust.terminal import log

_SAMPLE_BYTES = 4096
_MOST_VALUES_IN_PADDING = 16


def key_of(name: str, content: BinaryIO) -> str:
    """A digest of a file's name, size and middle, which survives moving and relabelling."""
    size = content.seek(0, os.SEEK_END)
    content.seek(size // 2)
    digest = hashlib.sha256(os.fsencode(f"{name}\0{size}\0"))
    # The middle of an uncompressed volume is the edge of a slice, which is blank in many scans.
    while sample := content.read(_SAMPLE_BYTES):
        digest.update(sample)
        if len(set(sample)) > _MOST_VALUES_IN_PADDING:
            break
    return digest.hexdigest()[:12]


def key_of_path(path: Path) -> str:
    """A folder, such as a DICOM series, is known by its largest file."""
    if path.is_dir():
        files = (child for child in path.iterdir() if child.is_file())
        path = max(files, key=lambda file: (file.stat().st_size, file.name))
    with path.open("rb") as content:
        return key_of(path.name, content)


def unseen_indices(keys: Sequence[str], trained_on: Collection[str], origin: object) -> list[int]:
    """The positions of the keys that are not in `trained_on`. Says how many others there are."""
    unseen = [index for index, key in enumerate(keys) if key not in trained_on]
    if not unseen:
        raise UserError(
            f"The model trained on all of {origin}. Give other data, "
            "or --split=train (--split=all if it has no splits) to score it regardless."
        )
    if len(unseen) < len(keys):
        log.warning(
            f"Leaving out {len(keys) - len(unseen)} of the {len(keys)} images of {origin}, because "
            "the model trained on them. --split=train or all takes them too."
        )
    return unseen


def warn_if_validated_on(keys: set[str], validated_on: Collection[str], origin: object) -> None:
    if count := len(keys.intersection(validated_on)):
        log.warning(
            f"Training validated on {count} of these {len(keys)} inputs of {origin}. They chose "
            "the model, so its figures are optimistic."
        )

"""Identifies inputs by hashes, so that evaluation can leave out those that a model trained on."""

import hashlib
import os
import statistics
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from keras_advrobust.errors import UserError
from keras_advrobust.io.problems import Problem, WithProblems

_SAMPLE_BYTES = 4096
_MAX_VALUES_IN_PADDING = 16
_BMP_AND_TIFF = b"BM", b"II", b"MM"


class Keys(NamedTuple):
    """Two hashes of an input. Neither changes when the input is moved or relabelled."""

    content: str  # ignores the file's name; runs record this one
    named: str  # includes the name; seeds the input's noise, and release 0.1.0 recorded it

    def is_in(self, recorded: Collection[str]) -> bool:
        return self.content in recorded or self.named in recorded


def compute_keys(name: str, content: BinaryIO) -> Keys:
    """Hashes a file's size and middle, so that a large data set need not be read whole."""
    size = content.seek(0, os.SEEK_END)
    content.seek(size // 2)
    samples = []
    # The middle of an uncompressed volume is the edge of a slice, which is blank in many scans.
    while sample := content.read(_SAMPLE_BYTES):
        samples.append(sample)
        if len(set(sample)) > _MAX_VALUES_IN_PADDING:
            break
    named = _digest(f"{name}\0{size}\0", samples)
    content.seek(0)
    # Uncompressed pictures from a fixed camera or a renderer can share both size and middle.
    if content.read(2) in _BMP_AND_TIFF:
        samples = [content.read()]
    return Keys(_digest(f"\0{size}\0", samples), named)


def keys_of_path(path: Path) -> Keys:
    """A folder, such as a DICOM series, is identified by one of its files."""
    if not path.is_dir():
        with path.open("rb") as stream:
            return compute_keys(path.name, stream)
    sizes = {child: child.stat().st_size for child in path.iterdir() if child.is_file()}
    largest = max(sizes, key=lambda file: (sizes[file], file.name))
    # The largest file may be a viewer or a report that every folder has, so the content key comes
    # from the files of median size. Their lowest hash does not depend on how they are numbered.
    visible = [file for file in sizes if not file.name.startswith(".")] or [largest]
    usual = statistics.median_high(sizes[file] for file in visible)
    content = min(keys_of_path(file).content for file in visible if sizes[file] == usual)
    return Keys(content, keys_of_path(largest).named)


def as_content_keys(recorded: Iterable[str], inputs: Iterable[Keys]) -> set[str]:
    """`recorded`, with the named key of each of `inputs` replaced by its content key."""
    content_of = {keys.named: keys.content for keys in inputs}
    return {content_of.get(key, key) for key in recorded}


def unseen_indices(
    inputs: Sequence[Keys], trained_on: Collection[str], origin: object
) -> WithProblems[list[int]]:
    """The indices of the inputs that are not in `trained_on`: at least one."""
    unseen = [index for index, keys in enumerate(inputs) if not keys.is_in(trained_on)]
    if not unseen:
        raise UserError(
            f"The model trained on all of {origin}. Give other data, "
            'or `split="train"` (`split="all"` if it has no splits) to score it regardless.'
        )
    text = (
        f"Leaving out {len(inputs) - len(unseen)} of the {len(inputs)} images of {origin}, "
        "because the model trained on them"
    )
    problem = Problem(text, hint='`split="train"` or `split="all"` takes them too.')
    return unseen, [problem] if len(unseen) < len(inputs) else []


def find_val_overlap(
    inputs: Collection[Keys], validated_on: Collection[str], origin: object
) -> list[Problem]:
    """Returns a problem if some of the inputs were used to select the model."""
    count = sum(keys.is_in(validated_on) for keys in inputs)
    text = f"Training validated on {count} of these {len(inputs)} inputs of {origin}"
    hint = "They chose the model, so its metrics are optimistic."
    return [Problem(text, hint=hint)] if count else []


def _digest(prefix: str, samples: Iterable[bytes]) -> str:
    return hashlib.sha256(os.fsencode(prefix) + b"".join(samples)).hexdigest()[:12]

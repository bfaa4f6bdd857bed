"""Labels as a reader finds them, whatever the format."""

import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple

import msgspec

from keras_advrobust.input_keys import keys_of
from keras_advrobust.reading.image_header import ImageHeader, read_header

Box = tuple[float, float, float, float]  # ymin, xmin, ymax, xmax

LARGEST_FRACTION = 2.0
"""A box in fractions of 1 may overrun its image, but one that goes past this is in pixels."""

_UNSEEN = re.compile(r"\x1b\[[\d;]*m|[\0\x1b\u200b\ufeff]")  # colour codes, padding, zero widths


class Label(msgspec.Struct, gc=False):
    """A struct, since millions of tuples would keep the garbage collector busy."""

    box: Box  # in pixels, unless the image says otherwise
    category: int | str  # a class's id or name
    crowd: bool = False
    area: float = 0.0  # 0 stands for the box's own


@dataclasses.dataclass(slots=True)
class RawImage:
    name: str  # the file's path, unless the image lies in a record
    stated_size: tuple[float, float]  # height and width, or zeros
    labels: list[Label]
    in_fractions: bool = False


class Content(NamedTuple):
    """What a quick look at an encoded image tells."""

    header: ImageHeader
    file_name: str
    key: str
    fingerprint: str


def look_at(file_name: str, encoded: BinaryIO) -> Content:
    """Raises as `read_header` does."""
    keys = keys_of(file_name, encoded)
    return Content(read_header(encoded), file_name, keys.named, keys.content)


@functools.lru_cache(maxsize=1 << 16)
def tidy_name(name: str) -> str:
    """One spelling for names that look alike: composed accents, and plain letters and spaces."""
    letters = (
        unicodedata.normalize("NFKC", character) if _is_full_width(character) else character
        for character in _UNSEEN.sub("", unicodedata.normalize("NFC", name))
    )
    return " ".join("".join(letters).split())


def number_classes(images: Iterable[RawImage], declared: Iterable[str] = ()) -> dict[int, str]:
    """Ids for a format that has only names: from 1 in sorted order, unless the names are ids."""
    names = {str(label.category) for image in images for label in image.labels}.union(declared)
    if all(name.isdecimal() and len(name) < 10 and name == str(int(name)) for name in names):
        return {int(name): name for name in sorted(names, key=int)}
    return dict(enumerate(sorted(names), start=1))


def box_around(xs: Sequence[float], ys: Sequence[float]) -> Box:
    return min(ys), min(xs), max(ys), max(xs)


def rotated(box: Box, degrees: float) -> Box:
    """The upright box around one that is turned about its centre, as CVAT's are."""
    top, left, bottom, right = box
    height, width = bottom - top, right - left
    sine, cosine = abs(math.sin(math.radians(degrees))), abs(math.cos(math.radians(degrees)))
    taller = (height * cosine + width * sine - height) / 2
    wider = (width * cosine + height * sine - width) / 2
    return top - taller, left - wider, bottom + taller, right + wider


def join_classes(classes: dict[int, str], own: dict[int, str], labels: Iterable[Label]) -> None:
    """Adds another file's `own` classes by name, and gives its `labels` the joint ids."""
    id_of = {name: class_id for class_id, name in classes.items()}
    joint = {}
    for class_id, name in own.items():
        free = class_id if class_id not in classes else max(*classes, *own) + 1
        joint[class_id] = id_of.get(name, free)
        classes[joint[class_id]] = name
    if any(old != new for old, new in joint.items()):
        for label in labels:
            label.category = joint[int(label.category)]


def _is_full_width(character: str) -> bool:
    return character.isalnum() and unicodedata.east_asian_width(character) == "F"

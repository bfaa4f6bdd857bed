"""Labels as a reader finds them, whatever the format."""

import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple
from xml.etree import ElementTree

import msgspec

from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.errors import UserError
from keras_advrobust.io.image_header import ImageHeader, read_header
from keras_advrobust.io.input_keys import keys_of
from keras_advrobust.io.limits import require_size
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.text import to_number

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


@dataclasses.dataclass(frozen=True)
class SplitLabels:
    format: str
    origin: str  # for messages
    read: Callable[[], DetectionSet]
    files: Callable[
        [], Iterable[Path | str]
    ]  # the label files and lists that `read` reads or names
    is_empty: bool = False  # tools leave empty files and folders for the splits that they skip
    problems: Sequence[Problem] = ()  # of the whole set


Splits = dict[str, SplitLabels]


_HEAD_BYTES = 4096


def root_tag(path: Path) -> str:
    """The lower-case name of the first element, from a glance at the file's start."""
    with path.open("rb") as file:
        head = re.sub(rb"<!--.*?-->", b"", _as_ascii(file.read(_HEAD_BYTES)), flags=re.DOTALL)
    match = re.search(rb"<(?:\w+:)?(\w+)", head)
    return match[1].decode().lower() if match else ""


def parse_xml(path: Path, limit: int) -> ElementTree.Element:
    """The root element, with tags and attribute names in lower case and without namespaces."""
    require_size(path, limit)
    data = path.read_bytes().lstrip()
    if b"<!ENTITY" in _as_ascii(data):
        raise UserError(
            f"{path} defines XML entities, which can expand without bound or pull in other files. "
            "Remove its <!DOCTYPE>."
        )
    try:
        root = ElementTree.fromstring(data)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(
            f"{path} is not valid XML: {error}. It must be whole and in UTF-8, with & written as "
            "&amp;."
        ) from error
    for element in root.iter():
        if not element.tag.islower() or "}" in element.tag:
            element.tag = element.tag.rpartition("}")[2].lower()
        if element.keys():
            element.attrib = {name.lower(): value for name, value in element.items()}
    return root


def xml_number(text: str | None, what: str, path: Path) -> float:
    try:
        return to_number(text or "")
    except ValueError as error:
        raise UserError(f"{path}, {what}: {error}.") from error


def _as_ascii(data: bytes) -> bytes:
    """Markup reads the same in UTF-16 once its zero bytes are gone."""
    return data.replace(b"\0", b"")

"""What all label readers share: raw labels, box geometry, class ids and XML parsing."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple
from xml.etree import ElementTree

import msgspec

from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.errors import UserError
from keras_advrobust.io.image_header import ImageHeader, read_header
from keras_advrobust.io.input_keys import compute_keys
from keras_advrobust.io.limits import require_size
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.text import parse_number

Box = tuple[float, float, float, float]  # ymin, xmin, ymax, xmax

LARGEST_FRACTION = 2.0
"""A box in fractions of 1 may overrun its image, but one that goes past this is in pixels."""
_HEAD_BYTES = 4096


class Label(msgspec.Struct, gc=False):
    """One box. It is a struct, since millions of tuples would slow the garbage collector."""

    box: Box  # in pixels, unless `RawImage.in_fractions`
    category: int | str  # a class's id or name
    crowd: bool = False
    area: float = 0.0  # in pixels; 0 means the box's area


@dataclasses.dataclass(slots=True)
class RawImage:
    """An image and its labels as the label file states them, before any check."""

    name: str  # as written, until `resolve_image_paths` makes it the file's path
    stated_size: tuple[float, float]  # height and width, or zeros if the format has none
    labels: list[Label]
    in_fractions: bool = False  # the boxes are in fractions of the image's sides


@dataclasses.dataclass(frozen=True)
class SplitLabels:
    """One split of a data set, before it is read."""

    format: str
    origin: str  # where its labels are, for messages
    read: Callable[[], DetectionSet]
    files: Callable[[], Iterable[Path | str]]  # its label files; others are reported as unread
    is_empty: bool = False  # tools leave empty files and folders for the splits that they skip
    problems: Sequence[Problem] = ()  # of the whole set


Splits = dict[str, SplitLabels]


class ImageInfo(NamedTuple):
    """What can be learnt from an encoded image without decoding it."""

    header: ImageHeader
    file_name: str
    key: str
    content_key: str


def read_image_info(file_name: str, encoded: BinaryIO) -> ImageInfo:
    """Raises as `read_header` does."""
    keys = compute_keys(file_name, encoded)
    return ImageInfo(read_header(encoded), file_name, keys.named, keys.content)


def assign_class_ids(images: Iterable[RawImage], declared: Iterable[str] = ()) -> dict[int, str]:
    """Numbers the class names from 1 in sorted order. Names that are all numbers are the ids."""
    names = {str(label.category) for image in images for label in image.labels}.union(declared)
    if all(name.isdecimal() and len(name) < 10 and name == str(int(name)) for name in names):
        return {int(name): name for name in sorted(names, key=int)}
    return dict(enumerate(sorted(names), start=1))


def bounding_box(xs: Sequence[float], ys: Sequence[float]) -> Box:
    return min(ys), min(xs), max(ys), max(xs)


def rotated_hull(box: Box, degrees: float) -> Box:
    """The axis-aligned box around one that is rotated about its centre, as CVAT's are."""
    top, left, bottom, right = box
    height, width = bottom - top, right - left
    sine, cosine = abs(math.sin(math.radians(degrees))), abs(math.cos(math.radians(degrees)))
    taller = (height * cosine + width * sine - height) / 2
    wider = (width * cosine + height * sine - width) / 2
    return top - taller, left - wider, bottom + taller, right + wider


def merge_class_ids(classes: dict[int, str], own: dict[int, str], labels: Iterable[Label]) -> None:
    """Adds another file's `own` classes to `classes` by name, and relabels its `labels`."""
    id_of = {name: class_id for class_id, name in classes.items()}
    joint = {}
    for class_id, name in own.items():
        free = class_id if class_id not in classes else max(*classes, *own) + 1
        joint[class_id] = id_of.get(name, free)
        classes[joint[class_id]] = name
    if any(old != new for old, new in joint.items()):
        for label in labels:
            label.category = joint[int(label.category)]


def root_tag(path: Path) -> str:
    """The lower-case name of an XML file's root element, without parsing the file."""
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
        return parse_number(text or "")
    except ValueError as error:
        raise UserError(f"{path}, {what}: {error}.") from error


def _as_ascii(data: bytes) -> bytes:
    """Markup reads the same in UTF-16 once its zero bytes are gone."""
    return data.replace(b"\0", b"")

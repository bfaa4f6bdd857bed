"""Parses the XML of Pascal VOC and CVAT."""

import re
from pathlib import Path
from xml.etree import ElementTree

from keras_advrobust.errors import UserError
from keras_advrobust.reading.limits import require_size
from keras_advrobust.reading.text_files import to_number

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

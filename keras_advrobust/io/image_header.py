"""What `decode_image` will make of a file, from its header alone."""

import math
import os
import struct
import warnings
from typing import BinaryIO, NamedTuple

from PIL import ExifTags, Image

from keras_advrobust.errors import UserError
from keras_advrobust.io.exif import EXIF_MARK
from keras_advrobust.io.images import ANIMATED_WEBP, DAMAGED, JPEG_SIGNATURE, PNG_DEPTH_BYTE
from keras_advrobust.io.limits import MAX_PIXELS, TOO_MANY_PIXELS

_APP1, _START_OF_SCAN = 0xE1, 0xDA
_START_OF_FRAME = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class ImageHeader(NamedTuple):
    stored_size: tuple[int, int]  # height and width before the EXIF rotation
    orientation: int  # 1 to 8
    has_sixteen_bits: bool

    @property
    def size(self) -> tuple[int, int]:
        """The upright image's height and width."""
        return self.stored_size[::-1] if self.orientation >= 5 else self.stored_size


def read_header(content: BinaryIO) -> ImageHeader:
    """A UserError's message is the end of a sentence about the image."""
    content.seek(0)
    header = _jpeg_header(content) if content.read(2) == JPEG_SIGNATURE else _other_header(content)
    if math.prod(header.stored_size) > MAX_PIXELS:
        raise UserError(TOO_MANY_PIXELS)
    return header


def _jpeg_header(content: BinaryIO) -> ImageHeader:
    """Steps from segment to segment. Pillow parses each, which is slow for 100,000 files."""
    size, orientation = (0, 0), 0
    while len(head := content.read(4)) == 4:
        mark, kind, length = struct.unpack(">BBH", head)
        if mark != 0xFF or kind in (0, 0xFF):  # padding
            content.seek(-3, os.SEEK_CUR)
            continue
        if kind == _START_OF_SCAN and all(size):
            return ImageHeader(size, orientation or 1, has_sixteen_bits=False)
        segment = content.read(max(0, length - 2))
        if kind in _START_OF_FRAME and len(segment) >= 5:
            size = struct.unpack_from(">HH", segment, 1)
        elif kind == _APP1 and segment.startswith(EXIF_MARK) and not orientation:
            orientation = _orientation(segment)
    raise UserError(DAMAGED)


def _other_header(content: BinaryIO) -> ImageHeader:
    try:
        with warnings.catch_warnings(action="ignore"):  # of large images
            image = Image.open(content, formats=("PNG", "BMP", "GIF", "WEBP"))
    except Image.DecompressionBombError as error:
        raise UserError(TOO_MANY_PIXELS) from error
    except (OSError, ValueError) as error:
        raise UserError(DAMAGED) from error
    if image.format == "WEBP" and getattr(image, "is_animated", False):
        raise UserError(ANIMATED_WEBP)
    orientation = _orientation(image.info["exif"]) if "exif" in image.info else 1
    content.seek(PNG_DEPTH_BYTE)
    has_sixteen_bits = image.format == "PNG" and content.read(1) == bytes([16])
    return ImageHeader((image.height, image.width), orientation, has_sixteen_bits)


def _orientation(block: bytes) -> int:
    """Not `Image.getexif`, which also obeys XMP, as neither browsers nor `decode_image` do."""
    tags = Image.Exif()
    try:
        with warnings.catch_warnings(action="ignore"):  # of flaws in other tags
            tags.load(block)
            orientation = tags.get(ExifTags.Base.Orientation, 1)
    except Exception:  # Pillow passes on whatever a damaged block makes its parser raise
        return 1
    return int(orientation) if orientation in range(1, 9) else 1

"""Reads an image's size and EXIF orientation without decoding its pixels."""

import contextlib
import math
import warnings
from typing import BinaryIO, NamedTuple

import tensorflow as tf
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from keras_advrobust.errors import UserError
from keras_advrobust.io.images import (
    ANIMATED_WEBP,
    DAMAGED,
    JPEG_SIGNATURE,
    PNG_DEPTH_BYTE,
    decode_image,
)
from keras_advrobust.io.limits import MAX_PIXELS, TOO_MANY_PIXELS


class ImageHeader(NamedTuple):
    stored_size: tuple[int, int]  # height and width before the EXIF rotation
    orientation: int  # 1 to 8
    has_sixteen_bits: bool

    @property
    def size(self) -> tuple[int, int]:
        """The upright image's height and width."""
        return self.stored_size[::-1] if self.orientation >= 5 else self.stored_size


def read_header(content: BinaryIO) -> ImageHeader:
    """Raises a UserError whose message follows the image's name, such as "is damaged..."."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of large images and faulty metadata
            image = Image.open(content, formats=("JPEG", "PNG", "BMP", "GIF", "WEBP"))
    except Image.DecompressionBombError as error:
        raise UserError(TOO_MANY_PIXELS) from error
    except (OSError, ValueError) as error:
        content.seek(0)
        # Pillow rejects a JPEG with malformed metadata, though its pixels may still decode.
        if content.read(2) == JPEG_SIGNATURE:
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                height, width, _ = decode_image(tf.constant(JPEG_SIGNATURE + content.read())).shape
                return ImageHeader((height, width), orientation=1, has_sixteen_bits=False)
        raise UserError(DAMAGED) from error
    if image.format == "WEBP" and getattr(image, "is_animated", False):
        raise UserError(ANIMATED_WEBP)
    if image.height * image.width > MAX_PIXELS:
        raise UserError(TOO_MANY_PIXELS)
    orientation = _orientation(image.info["exif"]) if "exif" in image.info else 1
    content.seek(PNG_DEPTH_BYTE)
    has_sixteen_bits = image.format == "PNG" and content.read(1) == bytes([16])
    return ImageHeader((image.height, image.width), orientation, has_sixteen_bits)


def tiff_pixel_count(content: BinaryIO) -> int:
    """The pixels of a TIFF image. 0 for another file, or for a dtype that Pillow cannot read."""
    content.seek(0)
    try:
        return math.prod(TiffImageFile(content).size)
    except Image.DecompressionBombError:  # Pillow's own limit, which is above ours
        return MAX_PIXELS + 1
    except (SyntaxError, OSError, ValueError):
        return 0


def _orientation(block: bytes) -> int:
    """Avoids `Image.getexif`, which also obeys XMP. Browsers and `decode_image` do not."""
    tags = Image.Exif()
    try:
        with warnings.catch_warnings(action="ignore"):  # of errors in other tags
            tags.load(block)
            orientation = tags.get(ExifTags.Base.Orientation, 1)
    except Exception:  # Pillow passes on whatever a damaged block makes its parser raise
        return 1
    return int(orientation) if orientation in range(1, 9) else 1

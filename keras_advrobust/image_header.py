"""What `decode_image` will make of a file, from its header alone."""

import warnings
from typing import BinaryIO, NamedTuple

from PIL import ExifTags, Image

from keras_advrobust.errors import UserError
from keras_advrobust.images import ANIMATED_WEBP, DAMAGED, PNG_DEPTH_BYTE
from keras_advrobust.limits import MAX_PIXELS, TOO_MANY_PIXELS

_DECODABLE = ("JPEG", "PNG", "BMP", "GIF", "WEBP")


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
    try:
        # Pillow warns of large images, and of flaws in EXIF tags that are not read here.
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(content, formats=_DECODABLE)
            orientation = _orientation(image.info["exif"]) if "exif" in image.info else 1
    except Image.DecompressionBombError as error:
        raise UserError(TOO_MANY_PIXELS) from error
    except (OSError, ValueError) as error:
        raise UserError(DAMAGED) from error
    if image.width * image.height > MAX_PIXELS:
        raise UserError(TOO_MANY_PIXELS)
    if image.format == "WEBP" and getattr(image, "is_animated", False):
        raise UserError(ANIMATED_WEBP)
    content.seek(PNG_DEPTH_BYTE)
    has_sixteen_bits = image.format == "PNG" and content.read(1) == bytes([16])
    return ImageHeader((image.height, image.width), orientation, has_sixteen_bits)


def _orientation(block: bytes) -> int:
    """Not `Image.getexif`, which also obeys XMP, as neither browsers nor `decode_image` do."""
    tags = Image.Exif()
    try:
        tags.load(block)
        orientation = tags.get(ExifTags.Base.Orientation, 1)
    except Exception:  # Pillow passes on whatever a damaged block makes its parser raise
        return 1
    return int(orientation) if orientation in range(1, 9) else 1

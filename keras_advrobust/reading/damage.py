"""Finds the images that cannot be used, and decides whether a data set can do without them."""

import io
import re
from pathlib import Path

import simplejpeg
import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.reading.image_header import read_header
from keras_advrobust.reading.images import DAMAGED, JPEG_SIGNATURE, decode_image, refusal_in

_MOST_UNREADABLE_SHARE = 0.05
# libjpeg's warnings of pixels that it had to make up.
_LOST_DATA = re.compile("[Pp]remature end|bad Huffman code|instead of RST")
_ZEROS = re.compile(rb"\0{256,}")
_MARKER, _END_OF_IMAGE = 0xFF, b"\xff\xd9"


def are_too_many(unreadable: int, total: int) -> bool:
    """So many unreadable inputs point to a fault of the whole set, such as an unfinished copy."""
    return unreadable == total or unreadable > max(1, _MOST_UNREADABLE_SHARE * total)


def why_unreadable(encoded: bytes) -> str | None:
    """Decodes an image. If that fails, returns the end of a sentence about it."""
    try:
        decode_image(tf.constant(encoded))
    except tf.errors.InvalidArgumentError as error:
        return refusal_in(error) or DAMAGED
    return DAMAGED if _is_incomplete_jpeg(encoded) else None


def require_complete(path: Path, encoded: bytes) -> None:
    if _is_incomplete_jpeg(encoded):
        raise UserError(f"{path} {DAMAGED}")


def _is_incomplete_jpeg(encoded: bytes) -> bool:
    """Whether some of its pixels are lost. TensorFlow's decoder fills them in without a word."""
    if not encoded.startswith(JPEG_SIGNATURE):
        return False
    warning = _first_warning(encoded)
    if "extraneous bytes" in warning:
        # Cameras leave bytes over before a marker, but so do zeros in place of pixels.
        content = io.BytesIO(encoded)
        try:
            read_header(content)
        except UserError:
            return True
        start = content.tell()
        scans = encoded[start:].partition(_END_OF_IMAGE)[0] + _END_OF_IMAGE
        if any(scans[zeros.end()] != _MARKER for zeros in _ZEROS.finditer(scans)):
            return True
        warning = _first_warning(encoded[:start] + _ZEROS.sub(b"", scans))  # padding is not missed
    return bool(_LOST_DATA.search(warning))


def _first_warning(jpeg: bytes) -> str:
    try:
        simplejpeg.decode_jpeg(jpeg, min_height=1, min_width=1, strict=True)  # at an eighth
    except ValueError as error:
        return str(error)
    return ""

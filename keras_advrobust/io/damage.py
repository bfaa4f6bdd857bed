"""Finds the images that cannot be used, and decides whether a data set can do without them."""

import re
from pathlib import Path

import simplejpeg
import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.io.images import DAMAGED, JPEG_SIGNATURE, decode_image, refusal_in

_MOST_UNREADABLE_SHARE = 0.05
# libjpeg's warnings of pixels that it had to make up.
_LOST_DATA = re.compile("[Pp]remature end|bad Huffman code|instead of RST")
_ZEROS = re.compile(rb"\0{256,}")
_MARKER = re.compile(rb"\xff[\xc0-\xfe]")
_PROGRESSIVE_FRAME, _START_OF_SCAN, _FIRST_METADATA = 0xC2, 0xDA, 0xE0
_END_OF_IMAGE, _ALL_COEFFICIENTS = b"\xff\xd9", bytes([0, 63, 0])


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
    if not _first_warning(encoded):
        return False
    # Only the first warning is passed on, so harmless ones must not hide the others.
    header, scans = _plain_header_and_scans(encoded)
    warning = _first_warning(header + scans)
    if "extraneous bytes" in warning:
        # Cameras leave bytes over before a marker, but so do zeros in place of pixels.
        scans = scans.partition(_END_OF_IMAGE)[0] + _END_OF_IMAGE
        if any(scans[zeros.end()] != 0xFF for zeros in _ZEROS.finditer(scans)):
            return True
        warning = _first_warning(header + _ZEROS.sub(b"", scans))  # padding is not missed
    return bool(_LOST_DATA.search(warning))


def _plain_header_and_scans(jpeg: bytes) -> tuple[bytes, bytes]:
    """The header loses its metadata and stray bytes, and gets standard scan parameters."""
    header, position, is_progressive = JPEG_SIGNATURE, 2, False
    while marker := _MARKER.search(jpeg, position):
        position = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
        kind, segment = marker[0][1], jpeg[marker.start() : position]
        is_progressive |= kind == _PROGRESSIVE_FRAME
        if kind == _START_OF_SCAN:
            header += segment if is_progressive else segment[:-3] + _ALL_COEFFICIENTS
            break
        if kind < _FIRST_METADATA:
            header += segment
    return header, jpeg[position:]


def _first_warning(jpeg: bytes) -> str:
    try:
        simplejpeg.decode_jpeg(jpeg, min_height=1, min_width=1, strict=True)  # at an eighth
    except ValueError as error:
        return str(error)
    return ""

"""Detects damaged images, including JPEGs that decode without an error but have lost pixels."""

import re
from pathlib import Path

import simplejpeg
import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.io.images import DAMAGED, JPEG_SIGNATURE, decode_image, rejection_reason

_MAX_UNREADABLE_FRACTION = 0.05
# The warnings that libjpeg gives when it has to fill in pixels.
_LOST_DATA = re.compile("[Pp]remature end|bad Huffman code|instead of RST")
_ZEROS = re.compile(rb"\0{256,}")
_MARKER = re.compile(rb"\xff[\xc0-\xfe]")
_PROGRESSIVE_FRAME, _START_OF_SCAN, _FIRST_METADATA = 0xC2, 0xDA, 0xE0
_END_OF_IMAGE, _ALL_COEFFICIENTS = b"\xff\xd9", bytes([0, 63, 0])


def too_many_unreadable(unreadable: int, total: int) -> bool:
    """Whether so many inputs fail that the whole set is suspect, as after an unfinished copy."""
    return unreadable == total or unreadable > max(1, _MAX_UNREADABLE_FRACTION * total)


def decoding_error(encoded: bytes) -> str | None:
    """Decodes an image. Returns why that fails, such as "is damaged...", or None."""
    try:
        decode_image(tf.constant(encoded))
    except tf.errors.InvalidArgumentError as error:
        return rejection_reason(error) or DAMAGED
    return DAMAGED if _is_incomplete_jpeg(encoded) else None


def require_complete_jpeg(path: Path, encoded: bytes) -> None:
    if _is_incomplete_jpeg(encoded):
        raise UserError(f"{path} {DAMAGED}")


def _is_incomplete_jpeg(encoded: bytes) -> bool:
    """Whether some pixels are lost. TensorFlow's decoder fills them in silently."""
    if not encoded.startswith(JPEG_SIGNATURE):
        return False
    if not _first_warning(encoded):
        return False
    # simplejpeg reports only the first warning, so remove the causes of harmless ones.
    header, scans = _split_header_and_scans(encoded)
    warning = _first_warning(header + scans)
    if "extraneous bytes" in warning:
        # Cameras pad the data before a marker, but zeroed pixels give the same warning.
        scans = scans.partition(_END_OF_IMAGE)[0] + _END_OF_IMAGE
        if any(scans[zeros.end()] != 0xFF for zeros in _ZEROS.finditer(scans)):
            return True
        warning = _first_warning(header + _ZEROS.sub(b"", scans))  # harmless if it was padding
    return bool(_LOST_DATA.search(warning))


def _split_header_and_scans(jpeg: bytes) -> tuple[bytes, bytes]:
    """Also cleans the header: no metadata or stray bytes, and standard scan parameters."""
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
        simplejpeg.decode_jpeg(jpeg, min_height=1, min_width=1, strict=True)  # at 1/8 size
    except ValueError as error:
        return str(error)
    return ""

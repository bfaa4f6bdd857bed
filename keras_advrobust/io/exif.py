"""EXIF rotation in TensorFlow operations: its decoders ignore it, and serving has no Python."""

import tensorflow as tf

from keras_advrobust.utils.runtime import subgraph

FLIPS = [[False, False], [False, True], [True, True], [True, False]] * 2
"""For orientations 1 to 8, whether rows and columns are reversed. 5 to 8 are transposed first."""

_ORIENTATION_TAG, _SHORT_TYPE = 0x0112, 3
_EXIF_MARK = b"Exif\0\0"
_APP1_MARKER = b"\xff\xe1"
_JPEG_SEARCH_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 16


def upright_jpeg(image: tf.Tensor, jpeg: tf.Tensor) -> tf.Tensor:
    """Rotates and flips `image` [H, W, C] by the EXIF orientation in its encoded file."""
    parts = _split(tf.strings.substr(jpeg, 0, _JPEG_SEARCH_BYTES), _EXIF_MARK)
    # A segment's marker and two bytes of length precede the mark.
    is_segment = tf.strings.substr(b"    " + parts[:-1], -4, 2) == _APP1_MARKER
    return _upright(image, tf.where(is_segment, parts[1:], b""))


def upright_png(image: tf.Tensor, png: tf.Tensor) -> tf.Tensor:
    before_pixels = _split(png, b"IDAT", limit=1)[0]
    return _upright(image, _split(before_pixels, b"eXIf")[1:])


def upright_webp(image: tf.Tensor, webp: tf.Tensor) -> tf.Tensor:
    chunks = tf.strings.substr(_split(webp, b"EXIF")[1:] + b"    ", 4, _BLOCK_BYTES)
    is_marked = tf.strings.substr(chunks, 0, len(_EXIF_MARK)) == _EXIF_MARK
    starts = tf.where(is_marked, len(_EXIF_MARK), 0)
    return _upright(image, tf.strings.substr(chunks, starts, starts + _BLOCK_BYTES))


def _split(content: tf.Tensor, mark: bytes, limit: int = -1) -> tf.Tensor:
    """Avoids tf.strings.split, which adds dozens of operations to make a ragged tensor."""
    return tf.raw_ops.StringSplitV2(input=content[None], sep=mark, maxsplit=limit).values


def _upright(image: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
    """Applies the orientation in the first of `candidates`, string [N], that is TIFF data."""
    starts = tf.strings.substr(candidates, 0, 4)
    blocks = tf.gather_nd(candidates, tf.where((starts == b"MM\0*") | (starts == b"II*\0")))

    def turn() -> tf.Tensor:
        orientation = _orientation(blocks[0])
        turned = tf.transpose(image, tf.where(orientation >= 5, [1, 0, 2], [0, 1, 2]))
        return tf.reverse(turned, tf.where(tf.gather(FLIPS, orientation - 1))[:, 0])

    return tf.cond(tf.size(blocks) > 0, turn, lambda: image)


@subgraph
def _orientation(tiff: tf.Tensor) -> tf.Tensor:
    """The orientation tag of an EXIF block, from 1 to 8. It is 1 if absent or invalid."""
    data = tf.cast(tf.io.decode_raw(tiff, tf.uint8, fixed_length=_BLOCK_BYTES), tf.int32)
    data = tf.reshape(data, [-1])
    big_endian = data[0] == ord("M")

    def short(offsets: tf.Tensor) -> tf.Tensor:
        offsets = tf.minimum(offsets, _BLOCK_BYTES - 2)
        first, second = tf.gather(data, offsets), tf.gather(data, offsets + 1)
        return tf.where(big_endian, first * 256 + second, second * 256 + first)

    directory = short(tf.where(big_endian, 6, 4))  # the low half of a 32-bit offset
    entries = directory + 2 + 12 * tf.range(short(directory))
    # Some cameras store the value in 32 bits. One of its halves is then 0.
    values = tf.maximum(short(entries + 8), short(entries + 10))
    values = tf.where(short(entries + 2) == _SHORT_TYPE, short(entries + 8), values)
    values = tf.where(short(entries) == _ORIENTATION_TAG, values, 1)
    orientation = tf.reduce_max(tf.concat([values, [1]], 0))
    return tf.where(orientation <= 8, orientation, 1)

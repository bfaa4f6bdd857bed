"""The one image decoder behind training, prediction and the exported model.

It refuses whatever it cannot read as a viewer shows it.
"""

from pathlib import Path

import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.reading import exif
from keras_advrobust.reading.folders import visible_files
from keras_advrobust.reading.limits import MAX_PIXELS, TOO_MANY_PIXELS
from keras_advrobust.reading.subgraph import subgraph

IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".webp"})
FORMATS = "JPEG, PNG, BMP, GIF or WebP"

# Each completes a sentence that starts with the image's name.
DAMAGED = f"is damaged, or is not a {FORMATS} image. Replace or remove it."
ANIMATED_WEBP = "is an animated WebP. Save one frame of it."
_RARE_BMP = "is a compressed BMP, or one of 1, 4 or 16 bits. Save it as PNG."
_DARK_PNG = "is a 16-bit PNG with no value above 4095, so it is all but black. Scale it to 8 bits."
_REFUSALS = TOO_MANY_PIXELS, ANIMATED_WEBP, _RARE_BMP, _DARK_PNG

JPEG_SIGNATURE = b"\xff\xd8"
_SIGNATURES = JPEG_SIGNATURE, b"\x89P", b"BM", b"GI", b"RI"
_HEAD_BYTES = 64
PNG_DEPTH_BYTE = 24


@subgraph
def decode_image(encoded: tf.Tensor) -> tf.Tensor:
    """Decodes a scalar string to uint8 RGB [height, width, 3], upright as a viewer shows it."""
    matches = tf.strings.substr(encoded, 0, 2) == _SIGNATURES
    encoded = _require(encoded, tf.reduce_any(matches), DAMAGED)
    decoders = _decode_jpeg, _decode_png, _decode_bmp, _decode_gif, _decode_webp
    image = tf.switch_case(
        tf.argmax(matches, output_type=tf.int32),
        [lambda decode=decode: decode(encoded) for decode in decoders],
    )
    return tf.ensure_shape(image, [None, None, 3])


def is_sixteen_bit_png(encoded: tf.Tensor) -> tf.Tensor:
    is_png = tf.strings.substr(encoded, 0, 4) == b"\x89PNG"
    return is_png & (_head(encoded)[PNG_DEPTH_BYTE] == 16)


def decode_png(png: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Upright RGB [height, width, 3], as uint8 or uint16."""
    head = _head(png)
    png = _require_size(png, _integer(head[16:20][::-1]), _integer(head[20:24][::-1]))
    return exif.upright_png(tf.io.decode_png(png, 3, dtype), png)


def read_image(path: Path) -> tf.Tensor:
    """Reads a file as `decode_image` does."""
    try:
        return decode_image(tf.constant(path.read_bytes()))
    except tf.errors.InvalidArgumentError as error:
        raise UserError(f"{path} {refusal_in(error) or DAMAGED}") from error


def refusal_in(error: tf.errors.OpError) -> str | None:
    """Why `decode_image` refused a sound image, as the end of a sentence about it."""
    return next((refusal for refusal in _REFUSALS if refusal in error.message), None)


def list_images(folder: Path) -> list[Path]:
    """The image files at any depth under `folder`, without hidden ones, sorted."""
    found = []
    for place, names in visible_files(folder):
        found += [place / name for name in names if is_image_name(name)]
    return sorted(found, key=lambda path: path.parts)


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


@subgraph
def _decode_jpeg(jpeg: tf.Tensor) -> tf.Tensor:
    shape = tf.io.extract_jpeg_shape(jpeg, tf.int64)
    jpeg = _require_size(jpeg, shape[0], shape[1])
    image = tf.io.decode_jpeg(jpeg, channels=3, dct_method="INTEGER_ACCURATE")
    return exif.upright_jpeg(image, jpeg)


@subgraph
def _decode_png(png: tf.Tensor) -> tf.Tensor:
    return tf.cond(
        is_sixteen_bit_png(png), lambda: _top_eight_bits(png), lambda: decode_png(png, tf.uint8)
    )


@subgraph
def _top_eight_bits(png: tf.Tensor) -> tf.Tensor:
    values = tf.cast(decode_png(png, tf.uint16), tf.int32)
    is_visible = (tf.reduce_max(values) > 4095) | tf.reduce_all(values % 257 == 0)
    return tf.cast(_require(values, is_visible, _DARK_PNG) // 256, tf.uint8)


@subgraph
def _decode_bmp(bmp: tf.Tensor) -> tf.Tensor:
    """TensorFlow's decoder takes a palette's indices for grey levels, and ignores compression."""
    head = _head(bmp)
    start, info_bytes, width, height, compression, red_mask = (
        _integer(head[offset : offset + 4]) for offset in (10, 14, 18, 22, 30, 54)
    )
    height = tf.minimum(height, 2**32 - height)  # negative if the top row comes first
    bits = head[28]
    is_plain = (compression == 0) | ((compression == 3) & (red_mask == 0xFF0000))
    is_plain &= (info_bytes >= 40) & ((bits == 8) | (bits == 24) | (bits == 32))
    bmp = _require(bmp, (info_bytes > 0) & (info_bytes < start), DAMAGED)
    bmp = _require_size(_require(bmp, is_plain, _RARE_BMP), height, width)
    # It also rejects the padding that Photoshop appends.
    bmp = tf.strings.substr(
        bmp, tf.zeros_like(start), start + (bits * width + 31) // 32 * 4 * height
    )
    pixels = tf.io.decode_bmp(bmp)

    def look_up() -> tf.Tensor:
        table = tf.strings.substr(bmp, 14 + info_bytes, tf.constant(1024, tf.int64))
        palette = tf.reshape(tf.io.decode_raw(table, tf.uint8, fixed_length=1024), [256, 4])
        return tf.gather(palette[:, 2::-1], tf.cast(pixels[..., 0], tf.int32))

    return tf.cond(bits == 8, look_up, lambda: pixels[..., :3])


@subgraph
def _decode_gif(gif: tf.Tensor) -> tf.Tensor:
    head = _head(gif)
    gif = _require_size(gif, _integer(head[6:8]), _integer(head[8:10]))
    return tf.io.decode_image(gif, channels=3, expand_animations=False)


@subgraph
def _decode_webp(webp: tf.Tensor) -> tf.Tensor:
    head = _head(webp)
    is_extended, is_lossless = head[15] == ord("X"), head[15] == ord("L")
    # Asked for an animation's first frame, TensorFlow's decoder writes past its buffer.
    webp = _require(webp, ~is_extended | (head[20] // 2 % 2 == 0), ANIMATED_WEBP)
    extended = [_integer(head[24:27]) + 1, _integer(head[27:30]) + 1]
    lossless = _integer(head[21:25]) // [1, 2**14] % 2**14 + 1
    lossy = _integer(head[26:30]) // [1, 2**16] % 2**14
    sides = tf.where(is_extended, extended, tf.where(is_lossless, lossless, lossy))
    webp = _require_size(webp, sides[0], sides[1])
    return exif.upright_webp(tf.io.decode_webp(webp)[0, ..., :3], webp)


def _head(encoded: tf.Tensor) -> tf.Tensor:
    """The first bytes as int64, with zeros past the end."""
    head = tf.io.decode_raw(encoded, tf.uint8, fixed_length=_HEAD_BYTES)
    return tf.cast(tf.reshape(head, [_HEAD_BYTES]), tf.int64)


def _integer(little_endian: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(little_endian * [256**place for place in range(little_endian.shape[0])])


def _require_size(encoded: tf.Tensor, side: tf.Tensor, other_side: tf.Tensor) -> tf.Tensor:
    return _require(encoded, side <= MAX_PIXELS // tf.maximum(other_side, 1), TOO_MANY_PIXELS)


def _require(value: tf.Tensor, condition: tf.Tensor, refusal: str) -> tf.Tensor:
    """`value`, which nothing can use before the condition has been checked."""
    with tf.control_dependencies([tf.debugging.Assert(condition, [f"The image {refusal}"])]):
        return tf.identity(value)

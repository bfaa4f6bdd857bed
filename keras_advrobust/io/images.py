"""The image decoder of training, prediction and the exported model, in TensorFlow operations.

It rejects any file that it cannot decode to the picture that an image viewer shows.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.io import exif
from keras_advrobust.io.folders import files_under, list_if_present
from keras_advrobust.io.limits import MAX_PIXELS, TOO_MANY_PIXELS
from keras_advrobust.utils.runtime import subgraph
from keras_advrobust.utils.terminal import log

IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".webp"})
FORMATS = "JPEG, PNG, BMP, GIF or WebP"

# Each completes a sentence that starts with the image's name.
DAMAGED = f"is damaged, or is not a {FORMATS} image. Replace or remove it."
ANIMATED_WEBP = "is an animated WebP. Save one frame of it."
_RARE_BMP = "is a compressed BMP, or one of 1, 4 or 16 bits. Save it as PNG."
_DARK_PNG = "is a 16-bit PNG with no value above 4095, so it is all but black. Scale it to 8 bits."
_REJECTIONS = TOO_MANY_PIXELS, ANIMATED_WEBP, _RARE_BMP, _DARK_PNG

JPEG_SIGNATURE = b"\xff\xd8"
_SIGNATURES = JPEG_SIGNATURE, b"\x89P", b"BM", b"GI", b"RI"
_HEAD_BYTES = 64
PNG_DEPTH_BYTE = 24
_PARALLEL_IMAGES = 10


@subgraph
def decode_image(encoded: tf.Tensor) -> tf.Tensor:
    """Decodes a scalar string to uint8 RGB [height, width, 3], upright as a viewer shows it."""
    image = _by_format(encoded, _decode_jpeg, _decode_png, _decode_bmp, _decode_gif, _decode_webp)
    return tf.ensure_shape(image, [None, None, 3])


def read_image(path: Path) -> tf.Tensor:
    """Reads a file as `decode_image` does."""
    try:
        return decode_image(tf.constant(path.read_bytes()))
    except tf.errors.InvalidArgumentError as error:
        raise UserError(f"{path} {rejection_reason(error) or DAMAGED}") from error


def decode_png(png: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Upright RGB [height, width, 3], as uint8 or uint16."""
    png = _assert_no_error(png, _png_error(png))
    return exif.upright_png(tf.io.decode_png(png, 3, dtype), png)


def is_sixteen_bit_png(encoded: tf.Tensor) -> tf.Tensor:
    is_png = tf.strings.substr(encoded, 0, 4) == b"\x89PNG"
    return is_png & (_first_bytes(encoded)[PNG_DEPTH_BYTE] == 16)


def rejection_reason(error: tf.errors.OpError) -> str | None:
    """Why `decode_image` rejected an intact image, in words that follow the image's name."""
    return next((reason for reason in _REJECTIONS if reason in error.message), None)


def explain_rejection(
    encoded: tf.Tensor, sixteen_bit_error: str = f"The image {_DARK_PNG}"
) -> tf.Tensor:
    """The error message, a scalar string, for an image that could not be decoded.

    For a damaged image this may itself fail. `sixteen_bit_error` is the message for an intact
    16-bit PNG, which can only have been rejected for its range of values.
    """
    reason = _by_format(encoded, _jpeg_error, _png_error, _bmp_error, _gif_error, _webp_error)
    is_intact = tf.cond(  # any use of the values makes the decoder run
        is_sixteen_bit_png(encoded) & (reason == ""),
        lambda: tf.reduce_max(tf.cast(decode_png(encoded, tf.uint16), tf.int32)) >= 0,
        lambda: False,
    )
    message = "The image " + tf.where(reason == "", DAMAGED, reason)
    return tf.where(is_intact, sixteen_bit_error, message)


def read_batch(
    encoded: tf.Tensor,
    read: Callable[[tf.Tensor], Any],
    explain_rejection: Callable[[tf.Tensor], tf.Tensor],
) -> tuple[Any, tf.Tensor]:
    """Maps encoded images, string [B], by `read`, so that a bad image does not fail the others.

    `read` must return a nest of tensors of fixed shapes.

    Returns:
        The batch, with ones in the rows that could not be read, and each row's error message,
        string [B], which is empty if there is none.
    """
    every_row = tf.range(tf.size(encoded))
    batch, is_read = _try_map(read, encoded, every_row)

    def explain() -> tf.Tensor:
        reasons, is_explained = _try_map(explain_rejection, encoded, every_row[~is_read])
        return tf.where(is_read, "", tf.where(is_explained, reasons, f"The image {DAMAGED}"))

    return batch, tf.cond(tf.reduce_all(is_read), lambda: tf.fill(tf.shape(encoded), ""), explain)


def allow_empty_batch(
    serve: Callable[[tf.Tensor], Any], spec: tf.TensorSpec
) -> Callable[[tf.Tensor], Any]:
    """Lets `serve` take a batch of no rows. Convolutions fail on one, so it gets a placeholder."""

    def serve_any(batch: tf.Tensor) -> Any:
        count = tf.shape(batch)[0]
        one_row = tf.TensorSpec([side or 1 for side in spec.shape], spec.dtype)
        outputs = serve(tf.cond(count > 0, lambda: batch, lambda: _placeholder(one_row)))
        return tf.nest.map_structure(lambda rows: rows[:count], outputs)

    return serve_any


def list_images(folder: Path) -> list[Path]:
    """The sorted image files at any depth under `folder`. Warns of unreadable subfolders."""
    files = (folder / name for name in files_under(folder, log.warning))
    return sorted(file for file in files if is_image_name(file.name))


def image_names(folder: Path) -> list[str]:
    """The names of the images directly in `folder`. Empty if it cannot be listed."""
    try:
        return list(filter(is_image_name, list_if_present(folder).files))
    except UserError:
        return []


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def _by_format(encoded: tf.Tensor, *functions: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Applies the function for the image's format. They are in the order of `_SIGNATURES`."""
    matches = tf.strings.substr(encoded, 0, 2) == _SIGNATURES
    encoded = _assert_no_error(encoded, tf.where(tf.reduce_any(matches), "", DAMAGED))
    return tf.switch_case(
        tf.argmax(matches, output_type=tf.int32),
        [lambda function=function: function(encoded) for function in functions],
    )


@subgraph
def _decode_jpeg(jpeg: tf.Tensor) -> tf.Tensor:
    jpeg = _assert_no_error(jpeg, _jpeg_error(jpeg))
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
    return tf.cast(_assert_no_error(values, tf.where(is_visible, "", _DARK_PNG)) // 256, tf.uint8)


@subgraph
def _decode_bmp(bmp: tf.Tensor) -> tf.Tensor:
    """TensorFlow's decoder takes a palette's indices for grey levels, and ignores compression."""
    bmp = _assert_no_error(bmp, _bmp_error(bmp))
    start, info_bytes, width, height, bits, _ = _bmp_header(bmp)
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
    gif = _assert_no_error(gif, _gif_error(gif))
    return tf.io.decode_image(gif, channels=3, expand_animations=False)


@subgraph
def _decode_webp(webp: tf.Tensor) -> tf.Tensor:
    webp = _assert_no_error(webp, _webp_error(webp))
    return exif.upright_webp(tf.io.decode_webp(webp)[0, ..., :3], webp)


# Each of these returns the reason to reject a file by its header, or "" if there is none.


def _jpeg_error(jpeg: tf.Tensor) -> tf.Tensor:
    shape = tf.io.extract_jpeg_shape(jpeg, tf.int64)
    return _size_error(shape[0], shape[1])


def _png_error(png: tf.Tensor) -> tf.Tensor:
    head = _first_bytes(png)
    return _size_error(_to_integer(head[16:20][::-1]), _to_integer(head[20:24][::-1]))


def _bmp_error(bmp: tf.Tensor) -> tf.Tensor:
    header = _bmp_header(bmp)
    error = tf.where(header.is_supported, _size_error(header.height, header.width), _RARE_BMP)
    return tf.where((header.info_bytes > 0) & (header.info_bytes < header.start), error, DAMAGED)


def _gif_error(gif: tf.Tensor) -> tf.Tensor:
    head = _first_bytes(gif)
    return _size_error(_to_integer(head[6:8]), _to_integer(head[8:10]))


def _webp_error(webp: tf.Tensor) -> tf.Tensor:
    head = _first_bytes(webp)
    is_extended, is_lossless = head[15] == ord("X"), head[15] == ord("L")
    extended = [_to_integer(head[24:27]) + 1, _to_integer(head[27:30]) + 1]
    lossless = _to_integer(head[21:25]) // [1, 2**14] % 2**14 + 1
    lossy = _to_integer(head[26:30]) // [1, 2**16] % 2**14
    sides = tf.where(is_extended, extended, tf.where(is_lossless, lossless, lossy))
    # Asked for an animation's first frame, TensorFlow's decoder writes past its buffer.
    is_animated = is_extended & (head[20] // 2 % 2 == 1)
    return tf.where(is_animated, ANIMATED_WEBP, _size_error(sides[0], sides[1]))


def _size_error(side: tf.Tensor, other_side: tf.Tensor) -> tf.Tensor:
    return tf.where(side <= MAX_PIXELS // tf.maximum(other_side, 1), "", TOO_MANY_PIXELS)


class _BmpHeader(NamedTuple):
    start: tf.Tensor  # of the pixels
    info_bytes: tf.Tensor
    width: tf.Tensor
    height: tf.Tensor
    bits: tf.Tensor
    is_supported: tf.Tensor


def _bmp_header(bmp: tf.Tensor) -> _BmpHeader:
    head = _first_bytes(bmp)
    start, info_bytes, width, height, compression, red_mask = (
        _to_integer(head[offset : offset + 4]) for offset in (10, 14, 18, 22, 30, 54)
    )
    height = tf.minimum(height, 2**32 - height)  # negative if the top row comes first
    bits = head[28]
    is_supported = (compression == 0) | ((compression == 3) & (red_mask == 0xFF0000))
    is_supported &= (info_bytes >= 40) & ((bits == 8) | (bits == 24) | (bits == 32))
    return _BmpHeader(start, info_bytes, width, height, bits, is_supported)


def _first_bytes(encoded: tf.Tensor) -> tf.Tensor:
    """The first bytes as int64, with zeros past the end."""
    head = tf.io.decode_raw(encoded, tf.uint8, fixed_length=_HEAD_BYTES)
    return tf.cast(tf.reshape(head, [_HEAD_BYTES]), tf.int64)


def _to_integer(little_endian: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(little_endian * [256**place for place in range(little_endian.shape[0])])


def _assert_no_error(value: tf.Tensor, reason: tf.Tensor) -> tf.Tensor:
    """Returns `value`, behind an assertion that `reason` is empty."""
    with tf.control_dependencies([tf.debugging.Assert(reason == "", ["The image " + reason])]):
        return tf.identity(value)


def _try_map(
    function: Callable[[tf.Tensor], Any], encoded: tf.Tensor, rows: tf.Tensor
) -> tuple[Any, tf.Tensor]:
    """Applies `function` to the given rows. Returns B results, and bool [B] for the successes.

    A graph cannot catch an error, but a tf.data pipeline inside it can drop the failed element.
    """
    count = tf.size(encoded)
    results = (
        tf.data.Dataset.from_tensor_slices((rows, tf.gather(encoded, rows)))
        .map(
            tf.autograph.experimental.do_not_convert(lambda row, item: (row, function(item))),
            num_parallel_calls=_PARALLEL_IMAGES,
        )
        .ignore_errors()
    )
    # The placeholder comes first, as row B, so that there is a batch even if every row fails.
    placeholder = tf.nest.map_structure(_placeholder, results.element_spec[1])
    results = tf.data.Dataset.from_tensors((count, placeholder)).concatenate(results)
    done, values = results.batch(tf.cast(count + 1, tf.int64)).get_single_element()
    positions = tf.scatter_nd(done[:, None], tf.range(tf.size(done)), [count + 1])[:count]
    return tf.nest.map_structure(lambda value: tf.gather(value, positions), values), positions > 0


def _placeholder(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.fill(spec.shape, "") if spec.dtype == tf.string else tf.ones(spec.shape, spec.dtype)

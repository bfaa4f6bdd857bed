"""The one image decoder behind training, prediction and the exported model.

It refuses whatever it cannot read as a viewer shows it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.io import exif
from keras_advrobust.io.folders import visible_files
from keras_advrobust.io.limits import MAX_PIXELS, TOO_MANY_PIXELS
from keras_advrobust.utils.runtime import subgraph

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
    image = _by_format(encoded, _decode_jpeg, _decode_png, _decode_bmp, _decode_gif, _decode_webp)
    return tf.ensure_shape(image, [None, None, 3])


def why_refused(
    encoded: tf.Tensor, sixteen_bit_refusal: str = f"The image {_DARK_PNG}"
) -> tf.Tensor:
    """The message for an image that could not be read. For a damaged one, this may fail too.

    Args:
        sixteen_bit_refusal: For a 16-bit PNG that is sound, and so was refused for its values.
    """
    reason = _by_format(encoded, _jpeg_flaw, _png_flaw, _bmp_flaw, _gif_flaw, _webp_flaw)
    is_sound = tf.cond(  # any use of the values makes the decoder run
        is_sixteen_bit_png(encoded) & (reason == ""),
        lambda: tf.reduce_max(tf.cast(decode_png(encoded, tf.uint16), tf.int32)) >= 0,
        lambda: False,
    )
    message = "The image " + tf.where(reason == "", DAMAGED, reason)
    return tf.where(is_sound, sixteen_bit_refusal, message)


def is_sixteen_bit_png(encoded: tf.Tensor) -> tf.Tensor:
    is_png = tf.strings.substr(encoded, 0, 4) == b"\x89PNG"
    return is_png & (_head(encoded)[PNG_DEPTH_BYTE] == 16)


def decode_png(png: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Upright RGB [height, width, 3], as uint8 or uint16."""
    png = _refusing(png, _png_flaw(png))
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


def _by_format(encoded: tf.Tensor, *functions: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Applies one of the functions, which are in the order of `_SIGNATURES`."""
    matches = tf.strings.substr(encoded, 0, 2) == _SIGNATURES
    encoded = _refusing(encoded, tf.where(tf.reduce_any(matches), "", DAMAGED))
    return tf.switch_case(
        tf.argmax(matches, output_type=tf.int32),
        [lambda function=function: function(encoded) for function in functions],
    )


@subgraph
def _decode_jpeg(jpeg: tf.Tensor) -> tf.Tensor:
    jpeg = _refusing(jpeg, _jpeg_flaw(jpeg))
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
    return tf.cast(_refusing(values, tf.where(is_visible, "", _DARK_PNG)) // 256, tf.uint8)


@subgraph
def _decode_bmp(bmp: tf.Tensor) -> tf.Tensor:
    """TensorFlow's decoder takes a palette's indices for grey levels, and ignores compression."""
    bmp = _refusing(bmp, _bmp_flaw(bmp))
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
    gif = _refusing(gif, _gif_flaw(gif))
    return tf.io.decode_image(gif, channels=3, expand_animations=False)


@subgraph
def _decode_webp(webp: tf.Tensor) -> tf.Tensor:
    webp = _refusing(webp, _webp_flaw(webp))
    return exif.upright_webp(tf.io.decode_webp(webp)[0, ..., :3], webp)


# A flaw is the refusal that a file's header earns, or "" if it earns none.


def _jpeg_flaw(jpeg: tf.Tensor) -> tf.Tensor:
    shape = tf.io.extract_jpeg_shape(jpeg, tf.int64)
    return _size_flaw(shape[0], shape[1])


def _png_flaw(png: tf.Tensor) -> tf.Tensor:
    head = _head(png)
    return _size_flaw(_integer(head[16:20][::-1]), _integer(head[20:24][::-1]))


def _bmp_flaw(bmp: tf.Tensor) -> tf.Tensor:
    header = _bmp_header(bmp)
    flaw = tf.where(header.is_plain, _size_flaw(header.height, header.width), _RARE_BMP)
    return tf.where((header.info_bytes > 0) & (header.info_bytes < header.start), flaw, DAMAGED)


def _gif_flaw(gif: tf.Tensor) -> tf.Tensor:
    head = _head(gif)
    return _size_flaw(_integer(head[6:8]), _integer(head[8:10]))


def _webp_flaw(webp: tf.Tensor) -> tf.Tensor:
    head = _head(webp)
    is_extended, is_lossless = head[15] == ord("X"), head[15] == ord("L")
    extended = [_integer(head[24:27]) + 1, _integer(head[27:30]) + 1]
    lossless = _integer(head[21:25]) // [1, 2**14] % 2**14 + 1
    lossy = _integer(head[26:30]) // [1, 2**16] % 2**14
    sides = tf.where(is_extended, extended, tf.where(is_lossless, lossless, lossy))
    # Asked for an animation's first frame, TensorFlow's decoder writes past its buffer.
    is_animated = is_extended & (head[20] // 2 % 2 == 1)
    return tf.where(is_animated, ANIMATED_WEBP, _size_flaw(sides[0], sides[1]))


def _size_flaw(side: tf.Tensor, other_side: tf.Tensor) -> tf.Tensor:
    return tf.where(side <= MAX_PIXELS // tf.maximum(other_side, 1), "", TOO_MANY_PIXELS)


class _BmpHeader(NamedTuple):
    start: tf.Tensor  # of the pixels
    info_bytes: tf.Tensor
    width: tf.Tensor
    height: tf.Tensor
    bits: tf.Tensor
    is_plain: tf.Tensor


def _bmp_header(bmp: tf.Tensor) -> _BmpHeader:
    head = _head(bmp)
    start, info_bytes, width, height, compression, red_mask = (
        _integer(head[offset : offset + 4]) for offset in (10, 14, 18, 22, 30, 54)
    )
    height = tf.minimum(height, 2**32 - height)  # negative if the top row comes first
    bits = head[28]
    is_plain = (compression == 0) | ((compression == 3) & (red_mask == 0xFF0000))
    is_plain &= (info_bytes >= 40) & ((bits == 8) | (bits == 24) | (bits == 32))
    return _BmpHeader(start, info_bytes, width, height, bits, is_plain)


def _head(encoded: tf.Tensor) -> tf.Tensor:
    """The first bytes as int64, with zeros past the end."""
    head = tf.io.decode_raw(encoded, tf.uint8, fixed_length=_HEAD_BYTES)
    return tf.cast(tf.reshape(head, [_HEAD_BYTES]), tf.int64)


def _integer(little_endian: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(little_endian * [256**place for place in range(little_endian.shape[0])])


def _refusing(value: tf.Tensor, refusal: tf.Tensor) -> tf.Tensor:
    """`value`, which nothing can use before the refusal has been found empty."""
    with tf.control_dependencies([tf.debugging.Assert(refusal == "", ["The image " + refusal])]):
        return tf.identity(value)


_PARALLEL_IMAGES = 10


def read_each(
    encoded: tf.Tensor,
    read: Callable[[tf.Tensor], Any],
    why_refused: Callable[[tf.Tensor], tf.Tensor],
) -> tuple[Any, tf.Tensor]:
    """Maps strings [B] by `read`, which gives a nest of tensors of fixed shapes.

    Returns:
        The batch, with ones in the rows that could not be read; and for each row its error,
        string [B], which is empty if there is none.
    """
    every_row = tf.range(tf.size(encoded))
    batch, is_read = _try_rows(read, encoded, every_row)

    def explain() -> tf.Tensor:
        reasons, is_explained = _try_rows(why_refused, encoded, every_row[~is_read])
        return tf.where(is_read, "", tf.where(is_explained, reasons, f"The image {DAMAGED}"))

    return batch, tf.cond(tf.reduce_all(is_read), lambda: tf.fill(tf.shape(encoded), ""), explain)


def even_if_empty(
    serve: Callable[[tf.Tensor], Any], spec: tf.TensorSpec
) -> Callable[[tf.Tensor], Any]:
    """Makes `serve` answer no rows with no rows. Convolutions fail on none, so it gets a filler."""

    def answer(batch: tf.Tensor) -> Any:
        count = tf.shape(batch)[0]
        one_row = tf.TensorSpec([side or 1 for side in spec.shape], spec.dtype)
        answers = serve(tf.cond(count > 0, lambda: batch, lambda: _filler(one_row)))
        return tf.nest.map_structure(lambda rows: rows[:count], answers)

    return answer


def _try_rows(
    function: Callable[[tf.Tensor], Any], encoded: tf.Tensor, rows: tf.Tensor
) -> tuple[Any, tf.Tensor]:
    """A result for each of the B strings, and bool [B]: whether it is `function`'s or a filler."""
    count = tf.size(encoded)
    results = (
        tf.data.Dataset.from_tensor_slices((rows, tf.gather(encoded, rows)))
        .map(
            tf.autograph.experimental.do_not_convert(lambda row, item: (row, function(item))),
            num_parallel_calls=_PARALLEL_IMAGES,
        )
        .ignore_errors()
    )
    # The filler comes first, as row B. It also makes a batch when every row has failed.
    filler = tf.nest.map_structure(_filler, results.element_spec[1])
    results = tf.data.Dataset.from_tensors((count, filler)).concatenate(results)
    done, values = results.batch(tf.cast(count + 1, tf.int64)).get_single_element()
    places = tf.scatter_nd(done[:, None], tf.range(tf.size(done)), [count + 1])[:count]
    return tf.nest.map_structure(lambda value: tf.gather(value, places), values), places > 0


def _filler(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.fill(spec.shape, "") if spec.dtype == tf.string else tf.ones(spec.shape, spec.dtype)

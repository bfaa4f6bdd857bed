"""The one image decoder behind training, prediction and the exported model."""

from pathlib import Path

import tensorflow as tf

from keras_advrobust.errors import UserError

IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".png", ".webp"})
FORMATS = "JPEG, PNG, BMP, GIF or WebP"

_EXIF_MARK = b"Exif\0\0"
_EXIF_SEARCH_BYTES = 1 << 16
_ORIENTATION_TAG = 0x0112


def decode_image(encoded: tf.Tensor) -> tf.Tensor:
    """Decodes a scalar string to uint8 RGB [height, width, 3], upright as a viewer shows it."""
    image = tf.cond(
        tf.io.is_jpeg(encoded),
        lambda: _turn_upright(
            tf.io.decode_jpeg(encoded, channels=3, dct_method="INTEGER_ACCURATE"),
            _exif_orientation(encoded),
        ),
        lambda: _decode_other(encoded),
    )
    return tf.ensure_shape(image, [None, None, 3])


def read_image(path: Path) -> tf.Tensor:
    """Reads a file as `decode_image` does."""
    try:
        return decode_image(tf.constant(path.read_bytes()))
    except tf.errors.InvalidArgumentError as error:
        raise UserError(f"{path} is damaged, or is not a {FORMATS} image.") from error


def list_images(folder: Path) -> list[Path]:
    """The image files at any depth under `folder`, without hidden ones, sorted."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def _decode_other(encoded: tf.Tensor) -> tf.Tensor:
    # The WebP decoder cannot drop an alpha channel itself.
    return tf.cond(
        tf.strings.substr(encoded, 0, 4) == b"RIFF",
        lambda: tf.io.decode_image(encoded, expand_animations=False)[..., :3],
        lambda: tf.io.decode_image(encoded, channels=3, expand_animations=False),
    )


def _exif_orientation(jpeg: tf.Tensor) -> tf.Tensor:
    """The EXIF orientation, 1 to 8. TensorFlow's decoder ignores it, and serving has no Python."""
    parts = tf.strings.split(tf.strings.substr(jpeg, 0, _EXIF_SEARCH_BYTES), _EXIF_MARK, maxsplit=1)
    return tf.cond(tf.size(parts) == 2, lambda: _tiff_orientation(parts[1]), lambda: tf.constant(1))


def _tiff_orientation(tiff: tf.Tensor) -> tf.Tensor:
    data = tf.cast(tf.io.decode_raw(tiff, tf.uint8, fixed_length=_EXIF_SEARCH_BYTES), tf.int32)
    data = tf.reshape(data, [-1])
    big_endian = data[0] == ord("M")

    def short(offsets: tf.Tensor) -> tf.Tensor:
        offsets = tf.minimum(offsets, _EXIF_SEARCH_BYTES - 2)
        first, second = tf.gather(data, offsets), tf.gather(data, offsets + 1)
        return tf.where(big_endian, first * 256 + second, second * 256 + first)

    directory = short(tf.where(big_endian, 6, 4))  # the low half of a 32-bit offset
    entries = directory + 2 + 12 * tf.range(short(directory))
    values = tf.where(short(entries) == _ORIENTATION_TAG, short(entries + 8), 1)
    orientation = tf.reduce_max(tf.concat([values, [1]], 0))
    return tf.where(orientation <= 8, orientation, 1)


def _turn_upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def turn() -> tf.Tensor:
        turned = tf.transpose(image, tf.where(orientation >= 5, [1, 0, 2], [0, 1, 2]))
        flip_rows = tf.gather([False, False, True, True, False, False, True, True], orientation - 1)
        flip_columns = tf.gather(
            [False, True, True, False, False, True, True, False], orientation - 1
        )
        return tf.reverse(turned, tf.where([flip_rows, flip_columns])[:, 0])

    return tf.cond(orientation == 1, lambda: image, turn)

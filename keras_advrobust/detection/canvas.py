"""Places an image of any size on the network's fixed canvas."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf


class Placement(NamedTuple):
    canvas: tf.Tensor  # float32 RGB [height, width, 3] in [0, 1]
    scale: tf.Tensor  # float32 [2]: canvas pixels per image pixel, down and across
    offset: tf.Tensor  # float32 [2]: canvas pixels cropped from the top and left


def place_on_canvas(
    image: tf.Tensor,
    size: tuple[int, int],
    padding_color: Sequence[float],
    zoom: float | tf.Tensor = 1.0,
    position: Sequence[float] | tf.Tensor = (0.0, 0.0),
    antialias: bool = False,
    transform: Callable[[tf.Tensor], tf.Tensor] | None = None,
) -> Placement:
    """Resizes uint8 RGB [H, W, 3], keeping its aspect ratio, and pads at the bottom and right.

    Args:
        image: The image.
        size: The canvas's height and width.
        padding_color: RGB in [0, 1].
        zoom: At 1 the image just fits.
        position: Where the crop lies in an image that overflows, from 0 to 1, down and across.
        antialias: When shrinking, average all pixels. Otherwise only the nearest four count.
        transform: Changes the visible part, float32 [h, w, 3] in [0, 1], before it is padded.
    """
    canvas_size = tf.constant(size, tf.float32)
    image_size = tf.cast(tf.shape(image)[:2], tf.float32)
    factor = tf.reduce_min(tf.floor(zoom * canvas_size) / image_size)
    # The 0.01 keeps a side that fits exactly from being rounded down by a pixel.
    resized_size = tf.maximum(tf.floor(image_size * factor + 1e-2), 1.0)
    offset = tf.floor(tf.nn.relu(resized_size - canvas_size) * position)
    top, left = tf.unstack(tf.cast(offset, tf.int32))
    resized = tf.image.resize(image, tf.cast(resized_size, tf.int32), antialias=antialias)
    visible = resized[top : top + size[0], left : left + size[1]] / 255
    height, width = tf.unstack(tf.shape(visible)[:2])
    if antialias:
        visible = tf.minimum(visible, 1.0)  # its weights may sum to a little over 1
    if transform is not None:
        visible = transform(visible)
    right = tf.broadcast_to(tf.constant(padding_color), [height, size[1] - width, 3])
    bottom = tf.broadcast_to(tf.constant(padding_color), [size[0] - height, size[1], 3])
    canvas = tf.concat([tf.concat([visible, right], 1), bottom], 0)
    return Placement(tf.ensure_shape(canvas, [*size, 3]), resized_size / image_size, offset)


def boxes_to_canvas(boxes: tf.Tensor, placement: Placement) -> tf.Tensor:
    """Moves boxes [N, 4], (ymin, xmin, ymax, xmax), from image pixels to canvas pixels."""
    moved = boxes * tf.tile(placement.scale, [2]) - tf.tile(placement.offset, [2])
    return tf.clip_by_value(moved, 0.0, tf.constant([*placement.canvas.shape[:2]] * 2, tf.float32))

"""Mosaic augmentation: four images on one canvas, each cropped around one of its objects.

Where objects fill little of their images, a canvas then holds several times as many.
"""

from typing import NamedTuple

import tensorflow as tf

TILES = 4
_CENTRE_RANGE = 0.4, 0.6  # where the tiles meet, as fractions of the canvas's sides
_MIN_SHOWN = 0.95  # the mean fraction of the four chosen objects that must fit their tiles
_MIN_VISIBLE = 0.25  # a box with less of its area in the tile is dropped


class Tile(NamedTuple):
    """Both are float32 [4], (ymin, xmin, ymax, xmax) in whole pixels."""

    place: tf.Tensor  # on the canvas
    crop: tf.Tensor  # in the image


def plan_tiles(
    image_sizes: tf.Tensor,
    boxes: list[tf.Tensor],
    size: tuple[int, int],
    scale_range: tuple[float, float],
    seed: tf.Tensor,
) -> tuple[list[Tile], tf.Tensor]:
    """Plans the tiles without decoding the images. Also returns whether their objects fit.

    Args:
        image_sizes: Float32 [4, 2], heights and widths.
        boxes: For each image, float32 [N, 4] in its pixels. N may be 0.
        size: The canvas's height and width.
        scale_range: The range of the zoom. At 1 an image would just fit the whole canvas.
        seed: A stateless seed.
    """
    uniforms = tf.random.stateless_uniform([TILES + 1, 4], seed)
    canvas = tf.constant(size, tf.float32)
    y, x = tf.unstack(tf.round(canvas * _interpolate(*_CENTRE_RANGE, uniforms[-1, :2])))
    places = tf.convert_to_tensor(
        [[0, 0, y, x], [0, x, y, size[1]], [y, 0, size[0], x], [y, x, *size]], tf.float32
    )
    chosen = tf.stack([_choose_box(boxes[n], image_sizes[n], uniforms[n, 0]) for n in range(TILES)])
    tile_sizes, object_sizes = _sides(places), tf.maximum(_sides(chosen), 1.0)
    unit = tf.reduce_min(canvas / image_sizes, 1)
    scales = unit * _interpolate(*scale_range, uniforms[:-1, 1])
    scales = tf.minimum(scales, tf.reduce_min(tile_sizes / object_sizes, 1))
    scales = tf.maximum(scales, unit * scale_range[0])
    scales = tf.maximum(scales, tf.reduce_max(tile_sizes / image_sizes, 1))  # no padding
    crop_sizes = tf.clip_by_value(tf.round(tile_sizes / scales[:, None]), 1.0, image_sizes)
    corners = _interpolate(chosen[:, :2], chosen[:, 2:] - crop_sizes, uniforms[:-1, 2:])
    corners = tf.clip_by_value(tf.round(corners), 0.0, image_sizes - crop_sizes)
    crops = tf.concat([corners, corners + crop_sizes], 1)
    shown = tf.reduce_prod(tf.minimum(crop_sizes / object_sizes, 1.0), 1)
    tiles = [Tile(*pair) for pair in zip(tf.unstack(places), tf.unstack(crops), strict=True)]
    return tiles, tf.reduce_mean(shown) >= _MIN_SHOWN


def assemble(
    images: list[tf.Tensor], boxes: list[tf.Tensor], tiles: list[Tile], antialias: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """From uint8 RGB images to a float32 canvas in [0, 1], and all their boxes on it in order.

    A box of which too little is visible comes back with no area.
    """
    parts, moved = [], []
    for image, own, (place, crop) in zip(images, boxes, tiles, strict=True):
        top, left, bottom, right = tf.unstack(tf.cast(crop, tf.int32))
        sides = tf.cast(_sides(place), tf.int32)
        parts.append(tf.image.resize(image[top:bottom, left:right], sides, antialias=antialias))
        start, end = tf.tile(crop[:2], [2]), tf.tile(crop[2:], [2])
        inside = tf.clip_by_value(own, start, end)
        areas, whole = (tf.reduce_prod(_sides(each), 1, keepdims=True) for each in (inside, own))
        placed = (inside - start) * tf.tile(_sides(place) / _sides(crop), [2])
        placed += tf.tile(place[:2], [2])
        moved.append(tf.where(areas >= _MIN_VISIBLE * whole, placed, 0.0))
    canvas = tf.concat([tf.concat(parts[:2], 1), tf.concat(parts[2:], 1)], 0)
    return tf.minimum(canvas / 255, 1.0), tf.concat(moved, 0)


def _choose_box(boxes: tf.Tensor, image_size: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """A random box, or a random point in an image that has none."""
    rows = tf.concat([boxes, tf.tile(uniform * image_size, [2])[None]], 0)
    return rows[tf.cast(uniform * tf.cast(tf.shape(boxes)[0], tf.float32), tf.int32)]


def _sides(boxes: tf.Tensor) -> tf.Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def _interpolate(low: float | tf.Tensor, high: float | tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    return low + (high - low) * uniform

"""AutoAugment's detection policy v0 (Zoph et al. 2020), from the Model Garden.

The policy and the pixel operations are the Model Garden's. Its own `distort_with_boxes` is not
used: it takes no seed, fills uncovered pixels with unlabelled mirror images of the objects, keeps a
box that has left the image as a strip along the border, and rounds boxes down to whole pixels.
"""

import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from keras_advrobust.utils.model_garden import model_garden_augment

Labelled = tuple[tf.Tensor, tf.Tensor]
"""A uint8 image [H, W, 3], and its boxes [N, 4] as (ymin, xmin, ymax, xmax) in pixels."""

Step = tuple[str, float, float]
"""An operation's name, its probability, and its magnitude from 0 to 10."""

_GREY = 128
_COCO_SIDE = 640  # the policy's distances suit COCO's images, so they follow the longer side


def auto_augment(image: tf.Tensor, boxes: tf.Tensor, seed: tf.Tensor) -> Labelled:
    """Applies one sub-policy at random. A box that leaves the image keeps its row, with no area."""
    policy = model_garden_augment().AutoAugment.detection_policy_v0()
    choice_seed, seed = tf.unstack(tf.random.split(seed))
    choice = tf.random.stateless_uniform([], choice_seed, 0, len(policy), tf.int32)
    branches = [functools.partial(apply_steps, steps, image, boxes, seed) for steps in policy]
    return tf.switch_case(choice, branches)


def apply_steps(
    steps: Sequence[Step], image: tf.Tensor, boxes: tf.Tensor, seed: tf.Tensor
) -> Labelled:
    """Applies each step of a sub-policy with its probability."""
    for number, (name, probability, magnitude) in enumerate(steps):
        if not probability:
            continue
        count = 4 + tf.shape(boxes)[0]
        uniforms = tf.random.stateless_uniform([count], tf.random.fold_in(seed, number))
        strength = magnitude / 10
        signed = tf.where(uniforms[0] < 0.5, strength, -strength)
        if name == "TranslateY_Only_BBoxes":  # applied to each box with a third of the probability
            chosen = tf.boolean_mask(boxes, uniforms[4:] < probability / 3)
            image = _shift_contents(image, chosen, 120 * signed * _scale(image))
        else:
            image, boxes = tf.cond(
                uniforms[1] < probability,
                functools.partial(_apply, name, image, boxes, strength, signed, uniforms[2:4]),
                functools.partial(tuple, (image, boxes)),
            )
    return tf.ensure_shape(image, [None, None, 3]), boxes


def _apply(
    name: str,
    image: tf.Tensor,
    boxes: tf.Tensor,
    strength: float,
    signed: tf.Tensor,
    point: tf.Tensor,
) -> Labelled:
    match name:
        case "Equalize":
            return model_garden_augment().equalize(image), boxes
        case "Color":
            return model_garden_augment().color(image, 0.1 + 1.8 * strength), boxes
        case "Cutout":
            return _cut_out(image, point * _size(image), 100 * strength * _scale(image)), boxes
        case "TranslateX_BBox":
            shift = tf.round(250 * signed * _scale(image))
            return _warp(image, boxes, tf.eye(2), tf.stack([0.0, shift]))
        case "ShearX_BBox":
            return _warp(image, boxes, tf.stack([[1.0, 0.0], [0.3 * signed, 1.0]]), tf.zeros(2))
        case "ShearY_BBox":
            return _warp(image, boxes, tf.stack([[1.0, 0.3 * signed], [0.0, 1.0]]), tf.zeros(2))
        case "Rotate_BBox":
            angle, centre = math.radians(30) * signed, _size(image) / 2
            matrix = tf.stack([[tf.cos(angle), -tf.sin(angle)], [tf.sin(angle), tf.cos(angle)]])
            return _warp(image, boxes, matrix, centre - tf.linalg.matvec(matrix, centre))
    raise ValueError(f"The policy has an unknown operation, {name}.")


def _warp(image: tf.Tensor, boxes: tf.Tensor, matrix: tf.Tensor, shift: tf.Tensor) -> Labelled:
    """Moves each point (y, x) to `matrix @ point + shift`, and each box to its corners' hull."""
    inverse = tf.linalg.inv(matrix)
    # The operation maps output to input, in (x, y), and counts from the first pixel's centre.
    offset = tf.linalg.matvec(inverse, 0.5 - shift) - 0.5
    rows = tf.concat([inverse[::-1, ::-1], offset[::-1, None]], 1)
    transform = tf.concat([tf.reshape(rows, [6]), tf.zeros(2)], 0)
    warped = model_garden_augment().transform(
        image, transform, fill_mode="constant", fill_value=_GREY
    )
    corners = tf.gather(boxes, [[0, 1], [0, 3], [2, 1], [2, 3]], axis=1)
    corners = tf.einsum("ij,ncj->nci", matrix, corners) + shift
    corners = tf.minimum(tf.maximum(corners, 0.0), _size(image))
    hulls = tf.concat([tf.reduce_min(corners, 1), tf.reduce_max(corners, 1)], 1)
    return tf.ensure_shape(warped, image.shape), hulls


def _cut_out(image: tf.Tensor, centre: tf.Tensor, half_side: tf.Tensor) -> tf.Tensor:
    rows, columns = (
        tf.abs(tf.range(_size(image)[axis]) + 0.5 - centre[axis]) < half_side for axis in (0, 1)
    )
    return tf.where((rows[:, None] & columns)[..., None], tf.constant(_GREY, tf.uint8), image)


def _shift_contents(image: tf.Tensor, boxes: tf.Tensor, distance: tf.Tensor) -> tf.Tensor:
    """Moves what is inside each box down. The boxes stay."""
    rows = tf.cast(tf.round(distance), tf.int32)

    def shift(image: tf.Tensor, box: tf.Tensor) -> tf.Tensor:
        content = image[box[0] : box[2], box[1] : box[3]]
        padding = [[tf.abs(rows)] * 2, [0, 0], [0, 0]]
        padded = tf.pad(content, padding, constant_values=_GREY)
        moved = padded[tf.abs(rows) - rows :][: tf.shape(content)[0]]
        return tf.raw_ops.TensorStridedSliceUpdate(
            input=image, begin=box[:2], end=box[2:], strides=[1, 1], value=moved
        )

    return tf.foldl(shift, tf.cast(tf.round(boxes), tf.int32), image, parallel_iterations=1)


def _size(image: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.shape(image)[:2], tf.float32)


def _scale(image: tf.Tensor) -> tf.Tensor:
    """Converts the policy's distances, which are for COCO's image size, to this image's pixels."""
    return tf.reduce_max(_size(image)) / _COCO_SIDE

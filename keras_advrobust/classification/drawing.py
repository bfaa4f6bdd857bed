"""Saliency maps (Simonyan et al., 2014), and pictures of them."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from PIL import Image

from keras_advrobust.attacks import Classifier
from keras_advrobust.attacks.signed_gradient import input_gradient
from keras_advrobust.utils.fonts import text_picture

_SIDE, _CAPTION_HEIGHT = 224, 20  # pixels
_BRIGHTEST_PERCENTILE = 99


def saliency(classifier: Classifier, images: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    """How strongly each pixel of [B, H, W, 3] moves the logit of `classes` [B], as [B, H, W]."""
    gradient = input_gradient(
        lambda x: tf.gather(classifier.logits(x), classes, batch_dims=1), images
    )
    return tf.reduce_max(tf.abs(gradient), -1)


def overlay(image: np.ndarray, saliency_map: np.ndarray) -> np.ndarray:
    """Paints a map [H, W] from red to yellow over a dimmed image [H, W, 3] in [0, 1]."""
    brightest = np.percentile(saliency_map, _BRIGHTEST_PERCENTILE) or 1
    heat = np.minimum(saliency_map / brightest, 1)[..., None]
    color = np.concatenate([np.ones_like(heat), heat, np.zeros_like(heat)], -1)
    return 0.6 * image * (1 - heat) + color * heat


def to_picture(image: np.ndarray) -> Image.Image:
    """Converts [H, W, 3] in [0, 1] to a square picture of a fixed size."""
    return Image.fromarray(np.round(255 * image).astype(np.uint8)).resize((_SIDE, _SIDE))


def draw_grid(rows: Sequence[Sequence[tuple[str, np.ndarray]]]) -> Image.Image:
    """A grid of captioned images, each [H, W, 3] in [0, 1]."""
    grid = Image.new("RGB", (_SIDE * len(rows[0]), (_SIDE + _CAPTION_HEIGHT) * len(rows)))
    for row, tiles in enumerate(rows):
        for column, (caption, image) in enumerate(tiles):
            tile = Image.new("RGB", (_SIDE, _SIDE + _CAPTION_HEIGHT))
            tile.paste(text_picture(caption, 12, "white", "black"), (2, 3))
            tile.paste(to_picture(image), (0, _CAPTION_HEIGHT))
            grid.paste(tile, (column * tile.width, row * tile.height))
    return grid

"""The Model Garden's image distortions, for float32 images [H, W, 3] in [0, 1].

They work in 8 bits, and fill the border by reflection. The Model Garden is slow to import, so that
waits for the first use.
"""

from collections.abc import Callable

import tensorflow as tf

from keras_advrobust.garden import garden_ops


def auto_augment(image: tf.Tensor) -> tf.Tensor:
    """One of the 25 sub-policies that Cubuk et al. (2019) found on ImageNet."""
    return _in_8_bits(garden_ops().AutoAugment("reduced_imagenet").distort, image)


def distort(image: tf.Tensor, level: float, seed: tf.Tensor) -> tf.Tensor:
    """One of the nine distortions of APRS, at a random strength of up to `level` in 10."""
    garden, (height, width) = garden_ops(), image.shape[:2]
    choice, size, side = tf.unstack(tf.random.stateless_uniform([3], seed))
    strength = (0.1 + size * (level - 0.1)) / 10
    signed = tf.where(side < 0.5, -strength, strength)

    def apply_one(pixels: tf.Tensor) -> tf.Tensor:
        bits = 4 - tf.cast(4 * strength, tf.uint8)
        threshold = 256 - tf.cast(256 * strength, tf.int32)
        distortions = [
            lambda: garden.autocontrast(pixels),
            lambda: garden.equalize(pixels),
            lambda: garden.posterize(pixels, bits),
            lambda: tf.cast(garden.solarize(tf.cast(pixels, tf.int32), threshold), tf.uint8),
            lambda: garden.rotate(pixels, 30 * signed),
            lambda: garden.transform(pixels, [1.0, 0.3 * signed, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0]),
            lambda: garden.transform(pixels, [1.0, 0.0, 0.0, 0.3 * signed, 1.0, 0.0, 0.0, 0.0]),
            lambda: garden.translate(pixels, [signed * width / 3, 0.0]),
            lambda: garden.translate(pixels, [0.0, signed * height / 3]),
        ]
        return tf.switch_case(tf.cast(choice * len(distortions), tf.int32), distortions)

    return _in_8_bits(apply_one, image)


def _in_8_bits(function: Callable[[tf.Tensor], tf.Tensor], image: tf.Tensor) -> tf.Tensor:
    pixels = function(tf.saturate_cast(tf.round(255 * image), tf.uint8))
    return tf.ensure_shape(tf.cast(pixels, tf.float32) / 255, image.shape)

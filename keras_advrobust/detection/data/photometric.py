"""Random changes of colour, sharpness and texture, which leave every object in its place.

They are broad families, after PRIME (Modas et al., ECCV 2022), and imitate no one corruption.
Images are float32 RGB [H, W, 3] in [0, 1], and seeds are TensorFlow's stateless ones.
"""

import math

import tensorflow as tf

_OCTAVES = 4
_TAPS = 3
_TONE_FREQUENCIES = 6
_WAVES = 12


def random_photometric(image: tf.Tensor, seed: tf.Tensor, strength: float = 1.0) -> tf.Tensor:
    """Applies each transform with probability 1/3, which leaves a fifth of images unchanged."""
    transforms = _filter, _band_gains, _texture, _colors
    seeds = tf.unstack(tf.random.split(seed, len(transforms) + 1))
    gates, amounts = tf.unstack(tf.random.stateless_uniform([2, len(transforms)], seeds.pop()))
    for index, (transform, own_seed) in enumerate(zip(transforms, seeds, strict=True)):
        image = tf.cond(
            gates[index] < 1 / 3,
            lambda: tf.clip_by_value(transform(image, own_seed, strength * amounts[index]), 0, 1),  # noqa: B023
            lambda: image,  # noqa: B023
        )
    return image


def _filter(image: tf.Tensor, seed: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    """A sparse kernel that sums to 1: the pixel, and a few others up to 2% of the image away."""
    values = tf.random.stateless_uniform([_TAPS, 3], seed, -1, 1)
    size = tf.cast(tf.shape(image)[:2], tf.float32)
    offsets = tf.cast(tf.round(values[:, :2] * (1 + 0.02 * amount * tf.reduce_max(size))), tf.int32)
    weights = 0.15 + 0.3 * values[:, 2]
    result = (1 - tf.reduce_sum(weights)) * image
    for tap in range(_TAPS):
        result += weights[tap] * tf.roll(image, offsets[tap], [0, 1])
    return result


def _band_gains(image: tf.Tensor, seed: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    """Scales the octaves of a Laplacian pyramid by a random walk, from coarse to fine."""
    steps = amount * (tf.random.stateless_normal([_OCTAVES], seed) - 0.5)
    gains = tf.minimum(tf.exp(tf.cumsum(steps, reverse=True)), 2.0)
    levels = [image[None]]
    for _ in range(_OCTAVES):
        levels.append(tf.nn.avg_pool2d(levels[-1], 2, 2, "SAME"))
    # Summing gain × (level - enlarged next level) this way takes one enlargement for each octave.
    weights = tf.concat([gains, [1.0]], 0) - tf.concat([[0.0], gains], 0)
    result = weights[-1] * levels[-1]
    for octave in reversed(range(_OCTAVES)):
        level = levels[octave]
        result = weights[octave] * level + tf.image.resize(result, tf.shape(level)[1:3])
    return result[0]


def _texture(image: tf.Tensor, seed: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    """Paints a random colour wherever a sum of plane waves passes a random level."""
    wave_seed, other_seed = tf.unstack(tf.random.split(seed))
    lengths, angles, phases = tf.unstack(tf.random.stateless_uniform([3, _WAVES], wave_seed))
    values = tf.random.stateless_uniform([8], other_seed)
    band, spread, level, sharpness, grey = tf.unstack(values[:5])
    height, width = tf.unstack(tf.cast(tf.shape(image)[:2], tf.float32))
    # Wavelengths run from 2 pixels to the image's side, evenly in the logarithm.
    lengths = 2 * (tf.maximum(height, width) / 2) ** (band + spread * (lengths - band))
    rows = tf.range(height)[:, None] * tf.sin(math.pi * angles) / lengths + phases
    columns = tf.range(width)[:, None] * tf.cos(math.pi * angles) / lengths
    rows, columns = 2 * math.pi * rows, 2 * math.pi * columns
    field = tf.matmul(
        tf.concat([tf.sin(rows), tf.cos(rows)], 1),
        tf.concat([tf.cos(columns), tf.sin(columns)], 1) * math.sqrt(2 / _WAVES),
        transpose_b=True,
    )
    opacity = tf.minimum(amount, 1.0) * tf.sigmoid(8**sharpness * (field - 2 * level))
    color = (values[5:] + 2 * grey) / 3
    return image + opacity[..., None] * (color - image)


def _colors(image: tf.Tensor, seed: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    """Mixes the channels, keeping grey as it is, and bends each by a smooth tone curve."""
    mix_seed, tone_seed = tf.unstack(tf.random.split(seed))
    mixing = 0.5 * amount * tf.random.stateless_normal([3, 3], mix_seed)
    mixing += tf.eye(3) - tf.reduce_mean(mixing, 0)
    mixed = tf.matmul(tf.reshape(image, [-1, 3]), 255 * mixing)
    frequencies, levels = tf.range(1.0, _TONE_FREQUENCIES + 1), tf.linspace(0.0, 1.0, 256)
    values = tf.random.stateless_normal([4, _TONE_FREQUENCIES], tone_seed)
    amplitudes = 0.12 * amount * (values[0] + values[1:] / 2) / frequencies
    curves = levels + amplitudes @ tf.sin(math.pi * frequencies[:, None] * levels)
    indices = tf.cast(tf.clip_by_value(mixed, 0, 255) + (256 * tf.range(3.0) + 0.5), tf.int32)
    return tf.reshape(tf.gather(tf.reshape(curves, [-1]), indices), tf.shape(image))

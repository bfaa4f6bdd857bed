"""The augmentations that the CAP paper combines with TRADES. They run in the input pipeline."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import tensorflow as tf

from keras_advrobust.utils.model_garden import model_garden_augment
from keras_advrobust.utils.validation import require_positive


class Example(NamedTuple):
    image: tf.Tensor  # float32 [H, W, 3] in [0, 1]
    target: tf.Tensor  # class probabilities [classes]


Partner = Callable[[], Example]
"""Loads another random example from the whole training set."""


class SampleAugmentation(Protocol):
    def __call__(self, example: Example, partner: Partner, seed: tf.Tensor) -> Example:
        """`seed` [2] is for TensorFlow's stateless generator."""


@dataclasses.dataclass(frozen=True)
class Mixup:
    """Blends two images and their labels.

    Args:
        alpha: The blending weight is sampled from Beta(alpha, alpha).
    """

    alpha: float = 1.0

    def __post_init__(self) -> None:
        require_positive("Mixup.alpha", self.alpha)

    def __call__(self, example: Example, partner: Partner, seed: tf.Tensor) -> Example:
        other, weight = partner(), _beta(self.alpha, seed)
        return Example(*(_blend(*pair, weight) for pair in zip(example, other, strict=True)))


@dataclasses.dataclass(frozen=True)
class CutOut:
    """Blacks out a box at a random centre.

    Args:
        relative_side: The box's sides, as a fraction of the image's.
    """

    relative_side: float = 0.5

    def __call__(self, example: Example, partner: Partner, seed: tf.Tensor) -> Example:
        box = _random_box(example.image, self.relative_side, seed)
        return example._replace(image=example.image * (1 - box))


@dataclasses.dataclass(frozen=True)
class CutMix:
    """Pastes a box from another image, and mixes the labels by area.

    Args:
        alpha: The box's fraction of the area is sampled from Beta(alpha, alpha).
        probability: The probability that an image is changed.
    """

    alpha: float = 1.0
    probability: float = 0.5

    def __post_init__(self) -> None:
        require_positive("CutMix.alpha", self.alpha)

    def __call__(self, example: Example, partner: Partner, seed: tf.Tensor) -> Example:
        for_choice, for_size, for_place = tf.unstack(tf.random.split(seed, 3))

        def pasted() -> Example:
            box = _random_box(example.image, tf.sqrt(_beta(self.alpha, for_size)), for_place)
            other = partner()
            target = _blend(example.target, other.target, tf.reduce_mean(box))
            return Example(_blend(example.image, other.image, box), target)

        is_chosen = tf.random.stateless_uniform([], for_choice) < self.probability
        return tf.cond(is_chosen, pasted, lambda: example)


@dataclasses.dataclass(frozen=True)
class FACT:
    """Blends another image's Fourier amplitudes into the image, and keeps its phases.

    Args:
        strength: The blending weight is uniform from 0 to this.
    """

    strength: float = 1.0

    def __call__(self, example: Example, partner: Partner, seed: tf.Tensor) -> Example:
        weight = self.strength * tf.random.stateless_uniform([], seed)
        return example._replace(image=mix_amplitudes(example.image, partner().image, weight))


@dataclasses.dataclass(frozen=True)
class APRS:
    """Distorts the image. Half the time it then swaps Fourier amplitudes with a further distortion.

    Args:
        level: The distortions' greatest strength, from 1 to 10.
    """

    level: float = 3.0

    def __call__(self, example: Example, partner: Partner, seed: tf.Tensor) -> Example:
        for_first, for_second, for_choice = tf.unstack(tf.random.split(seed, 3))
        first = distort(example.image, self.level, for_first)
        choice = tf.random.stateless_uniform([], for_choice)

        def recombined() -> tf.Tensor:
            second = distort(first, self.level, for_second)
            phase, amplitude = tf.cond(
                choice < 0.25, lambda: (first, second), lambda: (second, first)
            )
            return mix_amplitudes(phase, amplitude, 1.0)

        return example._replace(image=tf.cond(choice < 0.5, recombined, lambda: first))


@dataclasses.dataclass(frozen=True)
class AutoAugment:
    """The ImageNet policy of Cubuk et al. (2019).

    It is not seeded, so a resumed run augments differently.
    """

    def __call__(self, example: Example, partner: Partner, seed: tf.Tensor) -> Example:
        policy = model_garden_augment().AutoAugment("reduced_imagenet")
        return example._replace(image=_apply_to_uint8(policy.distort, example.image))


def mix_amplitudes(image: tf.Tensor, other: tf.Tensor, weight: float | tf.Tensor) -> tf.Tensor:
    """Keeps the phases of `image` [H, W, C], and blends in `other`'s amplitudes by `weight`."""
    own, others = (
        tf.signal.fft2d(tf.cast(tf.transpose(x, [2, 0, 1]), tf.complex64)) for x in (image, other)
    )
    amplitude, phase = _blend(tf.abs(own), tf.abs(others), weight), tf.math.angle(own)
    mixed = tf.signal.ifft2d(tf.complex(amplitude * tf.cos(phase), amplitude * tf.sin(phase)))
    return tf.clip_by_value(tf.transpose(tf.math.real(mixed), [1, 2, 0]), 0.0, 1.0)


def distort(image: tf.Tensor, level: float, seed: tf.Tensor) -> tf.Tensor:
    """One of the nine distortions of APRS, at a random strength of up to `level` in 10."""
    garden, (height, width) = model_garden_augment(), image.shape[:2]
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

    return _apply_to_uint8(apply_one, image)


def _blend(own: tf.Tensor, other: tf.Tensor, weight: float | tf.Tensor) -> tf.Tensor:
    return (1 - weight) * own + weight * other


def _beta(alpha: float, seed: tf.Tensor) -> tf.Tensor:
    pair = tf.random.stateless_gamma([2], seed, alpha, dtype=tf.float64)
    return tf.cast(pair[0] / tf.reduce_sum(pair), tf.float32)


def _random_box(image: tf.Tensor, relative_side: float | tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """[H, W, 1]: ones in a box around a uniform centre, cut off at the border."""
    centre = tf.random.stateless_uniform([2], seed)
    rows, columns = (
        tf.abs((tf.range(side, dtype=tf.float32) + 0.5) / side - centre[axis]) < relative_side / 2
        for axis, side in enumerate(image.shape[:2])
    )
    return tf.cast(rows[:, None, None] & columns[None, :, None], tf.float32)


def _apply_to_uint8(function: Callable[[tf.Tensor], tf.Tensor], image: tf.Tensor) -> tf.Tensor:
    pixels = function(tf.saturate_cast(tf.round(255 * image), tf.uint8))
    return tf.ensure_shape(tf.cast(pixels, tf.float32) / 255, image.shape)

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps
from scipy import stats

from keras_advrobust.classification import APRS, FACT, AutoAugment, CutMix, CutOut, Mixup
from keras_advrobust.classification.data import augmentation as augmentation_module
from keras_advrobust.classification.data.augmentation import Example

OWN, OTHER = np.float32(np.random.default_rng(0).integers(60, 178, (2, 12, 16, 3)) / 255)
PICTURE = Image.fromarray(np.uint8(np.round(255 * OWN)))


def augmented(augmentation, count=200):
    """Images, and the other class's weight in each label."""

    def example(image, label):
        return Example(tf.constant(image), tf.one_hot(label, 2))

    @tf.function(autograph=False)
    def augment(seed):
        return augmentation(example(OWN, 0), lambda: example(OTHER, 1), seed)

    images, targets = map(
        np.array, zip(*(augment(tf.constant([1, n])) for n in range(count)), strict=True)
    )
    np.testing.assert_allclose(targets.sum(1), 1, atol=1e-6)
    return images, targets[:, 1]


def spectrum(image):
    return np.fft.fft2(image, axes=(0, 1))


def with_amplitudes(image, amplitudes):
    return np.fft.ifft2(amplitudes * np.exp(1j * np.angle(spectrum(image))), axes=(0, 1)).real


def is_a_box(mask):
    return (mask == np.outer(mask.any(1), mask.any(0))).all()


def test_mixup_blends_image_and_label_by_one_beta_sample():
    images, fractions = augmented(Mixup(0.4))
    np.testing.assert_allclose(
        images, OWN + fractions[:, None, None, None] * (OTHER - OWN), atol=1e-6
    )
    assert stats.kstest(fractions, stats.beta(0.4, 0.4).cdf).pvalue > 0.01


def test_cutout_blacks_out_a_box_of_half_the_sides_and_keeps_the_label():
    images, fractions = augmented(CutOut())
    masks = (images == 0).all(-1)
    np.testing.assert_array_equal(images, OWN * ~masks[..., None])
    assert all(map(is_a_box, masks))
    assert (masks.any(2).sum(1).max(), masks.any(1).sum(1).max()) == (6, 8)
    assert masks.mean() == pytest.approx((0.5 - 0.25**2) ** 2, abs=0.015)  # less what is cut off
    assert not fractions.any()


def test_cutmix_weights_the_label_by_the_area_really_pasted():
    images, fractions = augmented(CutMix())
    masks = (images != OWN).any(-1)
    np.testing.assert_array_equal(images, np.where(masks[..., None], OTHER, OWN))
    assert all(map(is_a_box, masks))
    np.testing.assert_allclose(fractions, masks.mean((1, 2)), atol=1e-6)
    assert np.mean(fractions > 0) == pytest.approx(0.5, abs=0.1)


def test_fact_blends_amplitudes_and_keeps_phases_and_label():
    images, fractions = augmented(FACT(), 50)
    change = with_amplitudes(OWN, np.abs(spectrum(OTHER))) - OWN
    mixes = np.sum((images - OWN) * change, (1, 2, 3)) / np.sum(change**2)
    np.testing.assert_allclose(images, OWN + mixes[:, None, None, None] * change, atol=1e-5)
    assert stats.kstest(mixes, "uniform").pvalue > 0.01
    assert not fractions.any()


def test_aprs_recombines_two_views_half_the_time(monkeypatch):
    def distort(image, level, seed):
        return 0.25 + 0.6 * tf.reverse(image, [0]) ** 2

    monkeypatch.setattr(augmentation_module, "distort", distort)
    first = distort(OWN, 0, 0).numpy()
    second = distort(first, 0, 0).numpy()
    swapped = [
        with_amplitudes(a, np.abs(spectrum(b))) for a, b in [(first, second), (second, first)]
    ]
    images, fractions = augmented(APRS())
    found = [np.mean(np.abs(images - x).max((1, 2, 3)) < 1e-4) for x in (first, *swapped)]
    assert sum(found) == pytest.approx(1)
    assert found == pytest.approx([0.5, 0.25, 0.25], abs=0.08)
    assert not fractions.any()


def fraction_like(images, picture):
    return np.mean(np.abs(255 * images - np.array(picture)).max((1, 2, 3)) < 1.01)


@pytest.mark.slow
def test_aprs_s_distortions_are_pillow_s_or_move_pixels():
    distort = tf.function(lambda seed: augmentation_module.distort(OWN, 3.0, seed), autograph=False)
    images = np.array([distort(tf.constant([2, n])) for n in range(300)])
    assert fraction_like(images, ImageOps.autocontrast(PICTURE)) == pytest.approx(1 / 9, abs=0.05)
    posterized = sum(fraction_like(images, ImageOps.posterize(PICTURE, bits)) for bits in (3, 4))
    assert posterized == pytest.approx(1 / 9, abs=0.05)
    colours = set(map(tuple, np.reshape(PICTURE, (-1, 3))))
    kept = np.array([set(map(tuple, np.round(255 * x).reshape(-1, 3))) <= colours for x in images])
    # Solarising finds nothing this bright, and equalising needs more pixels.
    assert kept.mean() == pytest.approx(7 / 9, abs=0.08)
    assert 0.3 < np.mean(kept & (np.abs(images - OWN) > 1e-6).any((1, 2, 3))) < 5 / 9 + 0.05


@pytest.mark.slow
def test_autoaugment_applies_the_imagenet_policy():
    images, fractions = augmented(AutoAugment(), 300)
    assert (images.min(), images.max()) == (0, 1)
    # Inversion and an unchanged image both come from several of its 25 sub-policies.
    assert fraction_like(images, ImageOps.invert(PICTURE)) > 0.01
    assert 0.05 < fraction_like(images, PICTURE) < 0.7
    assert not fractions.any()

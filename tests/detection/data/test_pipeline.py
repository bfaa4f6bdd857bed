import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_advrobust.detection import Augmentation, EfficientDet, training_batches
from keras_advrobust.detection.data.datasets import open_for_evaluation
from keras_advrobust.detection.data.photometric import random_photometric
from tests.detection.data.writers import make_scenes, write_coco, write_records

STILL = Augmentation((1.0, 1.0), flip_left_right=False)


@pytest.fixture(scope="module")
def network():
    return EfficientDet(3, "tiny", anchor_scale=1.5)


def take(dataset, network, count, **options):
    batches = training_batches(dataset, network, (64, 64), 3, **options).take(count)
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)


@pytest.mark.parametrize("write", [write_coco, write_records])
def test_each_epoch_has_every_image_with_its_own_labels(write, network, tmp_path):
    counts = np.array([1, 0, 130, 1, 0, 110])
    dataset = open_for_evaluation(write(tmp_path, make_scenes(counts=counts)))
    images, targets = take(dataset, network, 6, augmentation=STILL)
    numbers = np.round(images[:, 0, 0, 0] * 255 / 20).astype(int)  # told by the grey level
    epochs = numbers.reshape(3, 6)
    np.testing.assert_array_equal(np.sort(epochs), [range(6)] * 3)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    np.testing.assert_array_equal(targets["classes"].max(1), np.minimum(counts[numbers], 3) - 1)


@pytest.mark.parametrize(("write", "auto_augment"), [(write_coco, True), (write_records, False)])
def test_a_later_start_gives_the_same_batches(write, auto_augment, network, tmp_path):
    dataset = open_for_evaluation(write(tmp_path, make_scenes()))
    options = {"seed": 3, "augmentation": Augmentation(auto_augment=auto_augment)}
    whole = take(dataset, network, 5, **options)
    later = take(dataset, network, 3, first_step=2, **options)
    np.testing.assert_equal(later, tf.nest.map_structure(lambda x: x[6:], whole))
    other = take(dataset, network, 5, seed=3 if auto_augment else 4)
    assert not np.array_equal(other[0], whole[0])


def test_photometric_transforms_follow_the_seed_and_touch_only_the_image(network, tmp_path):
    dataset = open_for_evaluation(write_coco(tmp_path, make_scenes()))
    plain = Augmentation((0.5, 0.9))
    options = {"seed": 3, "augmentation": dataclasses.replace(plain, photometric=1.0)}
    whole = images, targets = take(dataset, network, 8, **options)
    later = take(dataset, network, 3, first_step=5, **options)
    np.testing.assert_equal(later, tf.nest.map_structure(lambda x: x[15:], whole))
    plain_images, plain_targets = take(dataset, network, 8, seed=3, augmentation=plain)
    np.testing.assert_equal(targets, plain_targets)
    is_padding = plain_images == np.float32(network.padding_color)
    np.testing.assert_array_equal(images[is_padding], plain_images[is_padding])
    assert 0 < (images != plain_images).any((1, 2, 3)).mean() < 1


_transform = tf.function(
    random_photometric,
    [tf.TensorSpec([None, None, 3]), tf.TensorSpec([2], tf.int32), tf.TensorSpec([])],
)


@given(st.integers(0, 10**6), st.integers(1, 70), st.integers(1, 70), st.sampled_from([0.3, 1, 5]))
def test_photometric_transforms_keep_any_shape_and_the_range(seed, height, width, strength):
    image = np.random.default_rng(seed).random((height, width, 3), np.float32)
    result = _transform(image, [seed, 0], float(strength)).numpy()
    assert result.shape == image.shape
    assert 0 <= result.min() <= result.max() <= 1


def test_photometric_transforms_leave_an_object_in_its_place():
    image = np.zeros((96, 128, 3), np.float32)
    image[30:60, 40:100] = 1
    mean = np.mean([_transform(image, [seed, 0], 1.0) for seed in range(60)], 0)
    np.testing.assert_array_equal(mean > 0.5, image)


def test_crowd_boxes_are_not_targets(network, tmp_path):
    def crowd_the_bees(document):
        for annotation in document["annotations"]:
            annotation["iscrowd"] = int(annotation["category_id"] == 3)

    dataset = open_for_evaluation(write_coco(tmp_path, make_scenes(), crowd_the_bees))
    _, targets = take(dataset, network, 2, augmentation=STILL)
    assert set(np.unique(targets["classes"])) == {-1, 0, 2}

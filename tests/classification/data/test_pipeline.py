from unittest import mock

import numpy as np
import pytest
import SimpleITK as sitk
import tensorflow as tf

from keras_advrobust.classification import Mixup
from keras_advrobust.classification.data.datasets import load_evaluation_data
from keras_advrobust.classification.data.loading import load_input
from keras_advrobust.classification.data.pipeline import evaluation_batches, training_batches
from keras_advrobust.classification.data.preprocessing import Preprocessing
from tests.classification.data import writers

PREPROCESSING = Preprocessing((6, 8), slice_range=(0, 1))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixed")
    colour = np.stack([writers.texture(seed) for seed in range(3)], -1)
    return [
        writers.write_image(root / "a/1.png", writers.texture(3)),
        writers.write_image(root / "a/2.tif", colour),
        writers.write_nifti(root / "b/3.nii.gz", writers.scan()),
    ]


@pytest.fixture(scope="module")
def slices(inputs):
    return load_evaluation_data(inputs[0].parents[1], PREPROCESSING, "ab")[0]


@pytest.fixture(scope="module")
def expected(inputs):
    return np.concatenate([load_input(path, PREPROCESSING) for path in inputs])


def joined(dataset):
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *dataset)


def test_evaluation_gives_in_order_what_prediction_loads(slices, expected):
    images, labels = joined(evaluation_batches(slices, 3))
    np.testing.assert_array_equal(images, expected)
    assert labels.tolist() == [0, 0, 1, 1, 1, 1, 1]


def test_each_epoch_shows_each_slice_once_in_a_new_order_with_all_flips(slices, expected):
    dataset = training_batches(slices, 4, seed=1)
    assert dataset.element_spec == (
        tf.TensorSpec([4, 6, 8, 3]),
        {"labels": tf.TensorSpec([4, 2]), "indices": tf.TensorSpec([4], tf.int32)},
    )
    origins = {
        np.flip(image, axes).tobytes(): (index, axes)
        for index, image in enumerate(expected)
        for axes in [(), (0,), (1,), (0, 1)]
    }
    images, labels = joined(dataset.take(14))
    indices, flips = zip(*[origins[image.tobytes()] for image in images], strict=True)
    epochs = np.reshape(indices, (8, 7))
    assert (np.sort(epochs) == np.arange(7)).all()
    assert len(np.unique(epochs, axis=0)) == 8
    assert len(set(flips)) == 4
    np.testing.assert_array_equal(labels["indices"], indices)
    np.testing.assert_array_equal(labels["labels"], np.eye(2)[slices.labels[list(indices)]])


def test_a_stream_resumes_exactly_and_differs_by_seed(slices):
    whole, _ = joined(training_batches(slices, 3, seed=1).take(9))
    resumed, _ = joined(training_batches(slices, 3, seed=1, first_step=5).take(4))
    np.testing.assert_array_equal(resumed, whole[15:])
    assert not np.array_equal(joined(training_batches(slices, 3, seed=2).take(9))[0], whole)


def test_augmentation_starts_at_its_step_and_is_the_same_resumed_and_on_any_worker(slices):
    def stream(count, **options):
        batches = training_batches(
            slices, 4, 1, augmentation=Mixup(), augment_from_step=2, **options
        )
        return joined(batches.take(count))[0]

    whole, plain = stream(6), joined(training_batches(slices, 4, 1).take(6))[0]
    np.testing.assert_array_equal(whole[:8], plain[:8])
    assert (whole[8:] != plain[8:]).any((1, 2, 3)).mean() > 0.8
    np.testing.assert_array_equal(stream(3, first_step=3), whole[12:])
    second_worker = stream(6, context=tf.distribute.InputContext(2, 1, 2))
    np.testing.assert_array_equal(second_worker, whole[np.arange(24) % 4 >= 2])


def test_a_volume_is_decompressed_once(inputs):
    reader = sitk.ImageFileReader
    with mock.patch.object(reader, "Execute", autospec=True, side_effect=reader.Execute) as read:
        slices, _ = load_evaluation_data(inputs[0].parents[1], PREPROCESSING, "ab")
        joined(training_batches(slices, 7, seed=0).take(3))
    assert read.call_count == 1


def test_a_fixed_subset_keeps_images_with_their_samples(slices, expected):
    part = slices.fixed_subset(3)
    chosen = [slices.samples.index(sample) for sample in part.samples]
    assert len(chosen) == 3
    np.testing.assert_array_equal(joined(evaluation_batches(part, 2))[0], expected[chosen])

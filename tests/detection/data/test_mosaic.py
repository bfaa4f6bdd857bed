import io

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from keras_advrobust.detection import Augmentation, EfficientDet, training_batches
from keras_advrobust.detection.anchors import decode_boxes
from keras_advrobust.detection.data.datasets import open_for_evaluation
from keras_advrobust.detection.data.mosaic import assemble, plan_tiles
from keras_advrobust.errors import UserError
from tests.detection.data.writers import NAMES, write_coco, write_records

SIZE = 96, 128
MOSAIC = Augmentation((0.8, 1.2), flip_up_down=True, mosaic=1.0)


@pytest.fixture(scope="module")
def network():
    return EfficientDet(3, "tiny", anchor_scale=2)


def scenes(side):
    """Each black image has one square, whose colour channel is its class."""
    random = np.random.default_rng(0)
    for number in range(7):
        top, left = random.integers(0, 121 - side, 2).tolist()
        pixels, encoded = np.zeros((120, 160, 3), np.uint8), io.BytesIO()
        pixels[top : top + side, left : left + side, number % 3] = 255
        Image.fromarray(pixels).save(encoded, "PNG")
        box = list(NAMES)[number % 3], (top, left, top + side, left + side)
        yield f"{number}.png", encoded.getvalue(), 120, 160, [box]


def canvases(dataset, network, count, **options):
    """Each with its distinct boxes, as rows of four sides and the class."""
    batches = training_batches(dataset, network, SIZE, 2, MOSAIC, **options)
    for image, targets in batches.take(count).unbatch():
        boxes = decode_boxes(targets["boxes"], network.anchors(SIZE)).numpy().round(1)
        rows = np.column_stack([boxes, targets["classes"]])
        yield image.numpy(), np.unique(rows[rows[:, 4] >= 0].round().astype(int), axis=0)


@pytest.mark.parametrize(("side", "objects"), [(30, 4), (110, 1)])
def test_boxes_cover_their_objects_and_large_ones_stay_alone(side, objects, network, tmp_path):
    dataset = open_for_evaluation(write_coco(tmp_path, list(scenes(side))))
    for image, rows in canvases(dataset, network, 6):
        assert len(rows) == objects
        for top, left, bottom, right, channel in rows:
            assert image[top + 1 : bottom - 1, left + 1 : right - 1, channel].min() > 0.9
            image[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1, channel] = 0
        assert image.max() < 0.6  # only black and padding are left


def test_a_later_start_and_a_second_worker_get_the_same_mosaics(network, tmp_path):
    dataset = open_for_evaluation(write_records(tmp_path, list(scenes(30))))
    whole = list(canvases(dataset, network, 5))
    second = tf.distribute.InputContext(2, 1, 2)
    np.testing.assert_equal(
        list(canvases(dataset, network, 2, first_step=3, context=second)), whole[7::2]
    )
    assert not np.array_equal(next(canvases(dataset, network, 1, seed=1))[0], whole[0][0])


@given(st.lists(st.integers(1, 300), min_size=8, max_size=8), st.integers(0, 1000))
def test_images_of_any_shape_with_or_without_boxes_fill_the_canvas(sides, seed):
    sizes = np.float32(sides).reshape(4, 2)
    boxes = [
        np.float32([[0, 0, *size]] * number).reshape(-1, 4) for number, size in enumerate(sizes)
    ]
    tiles, _ = plan_tiles(sizes, boxes, SIZE, (0.5, 2.0), tf.constant([seed, 0]))
    images = [tf.fill([*size.astype(int), 3], np.uint8(255)) for size in sizes]
    canvas, moved = assemble(images, boxes, tiles, antialias=True)
    np.testing.assert_allclose(canvas, np.ones([*SIZE, 3]), atol=1e-5)
    assert moved.shape == (6, 4)
    assert np.all((moved >= 0) & (moved <= np.tile(SIZE, 2) + 1e-3))


def test_the_probability_is_checked():
    with pytest.raises(UserError, match="from 0 to 1"):
        Augmentation(mosaic=4)

import numpy as np
import pytest
import tensorflow as tf
from official.vision.ops import augment as garden

from keras_advrobust.detection.data.auto_augment import apply_steps, auto_augment

SEEDS = [tf.constant([number, 0], tf.int64) for number in range(6)]
GEOMETRIC = [("TranslateX_BBox", 4), ("ShearX_BBox", 5), ("ShearY_BBox", 2), ("Rotate_BBox", 10)]


def apply(name, magnitude, image, boxes, seed, probability=1.0):
    boxes = tf.constant(np.reshape(boxes, (-1, 4)), tf.float32)
    image, boxes = apply_steps([(name, probability, magnitude)], tf.constant(image), boxes, seed)
    return image.numpy(), boxes.numpy()


def white_box(box, size=(200, 320)):
    image = np.zeros((*size, 3), np.uint8)
    image[box[0] : box[2], box[1] : box[3]] = 255
    return image


@pytest.mark.parametrize(("name", "magnitude"), GEOMETRIC)
@pytest.mark.parametrize("box", [(70, 120, 110, 190), (99, 150, 101, 152)])
def test_a_box_stays_the_hull_of_its_pixels(name, magnitude, box):
    for seed in SEEDS:
        image, (moved,) = apply(name, magnitude, white_box(box), box, seed)
        pixels = np.argwhere(image[..., 0] == 255)
        np.testing.assert_allclose(moved, [*pixels.min(0), *pixels.max(0) + 1], atol=1)
        assert (moved[2:] - moved[:2] >= 2).all()


@pytest.mark.parametrize(("name", "magnitude"), GEOMETRIC)
def test_boxes_move_as_the_model_gardens_do(name, magnitude):
    box, size = np.array([170, 220, 260, 390]), (480, 640)
    image, extent = white_box(box, size), np.tile(size, 2)
    operation = garden.NAME_TO_FUNC[name]
    (level,) = garden.level_to_arg(100, 250)[name](magnitude)
    relative = tf.constant([box / extent], tf.float32)
    results = [operation(tf.constant(image), relative, x, [128] * 3) for x in (level, -level)]
    expected = [boxes[0].numpy() * extent for _, boxes in results]
    moved = [apply(name, magnitude, image, box, seed)[1][0] for seed in SEEDS]
    distances = np.abs(np.array(moved)[:, None] - expected).max(-1)
    assert distances.min(1).max() < 2  # it rounds down twice
    assert set(distances.argmin(1)) == {0, 1}


def test_an_object_at_the_edge_leaves_no_box_behind_and_no_mirror_image():
    box, outcomes = (50, 0, 90, 20), set()
    for seed in SEEDS:
        image, (moved,) = apply("TranslateX_BBox", 4, white_box(box), box, seed)
        area = np.prod(moved[2:] - moved[:2])
        assert (image[..., 0] == 255).sum() == area
        assert (image[..., 0] == 128).sum() == 200 * 50
        outcomes.add(area)
    assert outcomes == {0, 800}


def test_a_box_only_shift_moves_the_content_with_a_third_of_the_probability():
    image = np.broadcast_to(np.arange(100, dtype=np.uint8)[:, None, None], (100, 640, 3))
    boxes = [(10, x, 90, x + 2) for x in range(0, 600, 2)]
    shifted, same = apply("TranslateY_Only_BBoxes", 2, image, boxes, SEEDS[0], probability=0.6)
    np.testing.assert_array_equal(same, boxes)
    changed = (shifted != image).any(-1)
    assert not changed[:10].any() | changed[90:].any() | changed[:, 600:].any()
    columns = changed[:, :600].any(0)
    assert columns.mean() == pytest.approx(0.2, abs=0.06)
    down, up = [128] * 24 + [*range(10, 66)], [*range(34, 90)] + [128] * 24
    assert shifted[10:90, columns.argmax(), 0].tolist() in (down, up)


def test_cutout_is_a_square_of_a_quarter_of_the_longer_side():
    image = np.zeros((320, 240, 3), np.uint8)
    cuts = [apply("Cutout", 8, image, [], seed)[0][..., 0] == 128 for seed in SEEDS]
    assert max(cut.sum() for cut in cuts) == 80 * 80
    assert min(cut.sum() for cut in cuts) >= 40 * 40


def test_the_policy_is_seeded_and_copes_with_tiny_edge_and_absent_boxes():
    specs = [None, None, 3], [None, 4], [2]
    types = tf.uint8, tf.float32, tf.int64
    augment = tf.function(auto_augment, list(map(tf.TensorSpec, specs, types)))
    random = np.random.default_rng(0)
    for height, width in (1, 1), (3, 200), (200, 3), (48, 64):
        image = random.integers(0, 256, (height, width, 3), np.uint8)
        awkward = [[0, 0, 1, 1], [1 - 1e-3, 1 - 1e-3, 1, 1], [0, 0.5, 1, 0.501], [0, 0, 1e-4, 1e-4]]
        for relative in np.zeros((0, 4)), np.array(awkward):
            boxes, results = (relative * [height, width, height, width]).astype("float32"), set()
            for number in range(60):
                output, moved = (x.numpy() for x in augment(image, boxes, [number, 0]))
                assert (output.shape, moved.shape) == (image.shape, boxes.shape)
                assert ((moved >= 0) & (moved <= [height, width] * 2)).all()
                assert (moved[:, 2:] >= moved[:, :2]).all()
                np.testing.assert_array_equal(augment(image, boxes, [number, 0])[0], output)
                results.add(output.tobytes())
    assert len(results) > 10

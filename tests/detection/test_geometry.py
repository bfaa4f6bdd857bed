"""Anchors, matching, the canvas and NMS."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_advrobust.detection import Augmentation, assign_targets
from keras_advrobust.detection.anchors import (
    anchor_boxes,
    decode_boxes,
    encode_boxes,
    iou_and_giou,
)
from keras_advrobust.detection.canvas import place_on_canvas
from keras_advrobust.detection.inference import best_candidates, suppress_overlaps
from tests.detection.plain import giou, iou

ANCHORS = anchor_boxes((40, 56), (3, 4), 2.0, (1, 2, 0.5))
seeds = st.integers(0, 2**31 - 1)


def random_boxes(random, count):
    corner = random.uniform(0, 30, (count, 2))
    return np.hstack([corner, corner + random.uniform(1, 30, (count, 2))]).astype("float32")


def test_first_anchors_of_d0():
    first = anchor_boxes((512, 512), (3, 4, 5, 6, 7), 4.0, (1, 2, 0.5))[:2]
    expected = [(-12, -12, 20, 20), (-7.314, -18.627, 15.314, 26.627)]
    np.testing.assert_allclose(first, expected, atol=1e-3)


@given(seeds)
def test_decoding_inverts_encoding(seed):
    boxes = random_boxes(np.random.default_rng(seed), len(ANCHORS))
    decoded = decode_boxes(encode_boxes(boxes, ANCHORS), ANCHORS)
    np.testing.assert_allclose(decoded, boxes, atol=1e-3)


@given(seeds, st.integers(0, 6))
def test_matching_equals_a_plain_search(seed, count):
    boxes = random_boxes(np.random.default_rng(seed), count)
    targets = assign_targets(ANCHORS, boxes, np.arange(count))
    overlaps = np.array([[iou(a, b) for b in boxes] for a in ANCHORS])
    expected = np.array([row.argmax() if (row >= 0.5).any() else -1 for row in overlaps])
    for box in reversed(range(count)):
        expected[overlaps[:, box].argmax()] = box
    np.testing.assert_array_equal(targets["classes"], expected)
    positive = expected >= 0
    decoded = decode_boxes(targets["boxes"], ANCHORS).numpy()
    np.testing.assert_allclose(decoded[positive], boxes[expected[positive]], atol=1e-3)


@given(seeds, st.integers(0, 6), st.sampled_from([2, 9, 500]))
def test_matching_several_anchors_equals_a_plain_search(seed, count, claims):
    boxes = random_boxes(np.random.default_rng(seed), count)
    overlaps = np.array([[iou(a, b) for b in boxes] for a in ANCHORS]).reshape(len(ANCHORS), count)
    claimed = np.zeros_like(overlaps, bool)
    for index, (box, column) in enumerate(zip(boxes, overlaps.T, strict=True)):
        offsets = (ANCHORS - box)[:, :2] + (ANCHORS - box)[:, 2:]
        order = np.argsort(-column * (1 - 1e-5 * np.abs(offsets).sum(1)), kind="stable")
        claimed[order[column[order] >= column.max() / 4][:claims], index] = True
    expected = [
        (row * claims).argmax() if claims.any() else row.argmax() if (row >= 0.5).any() else -1
        for row, claims in zip(overlaps, claimed, strict=True)
    ]
    targets = assign_targets(ANCHORS, boxes, np.arange(count), claims)
    np.testing.assert_array_equal(targets["classes"], expected)


def test_a_box_inside_many_anchors_claims_the_nearest():
    anchors = anchor_boxes((64, 64), (3,), 4.0, (1,))
    targets = assign_targets(anchors, [[33.0, 25, 39, 31]], [0], anchors_per_box=5)
    claimed = anchors[targets["classes"] == 0]
    centres = {tuple(centre) for centre in (claimed[:, :2] + claimed[:, 2:]) / 2}
    assert centres == {(36, 28), (28, 28), (44, 28), (36, 20), (36, 36)}


@given(seeds)
def test_the_iou_and_giou_of_deltas_are_those_of_the_boxes(seed):
    random = np.random.default_rng(seed)
    first, second = (random_boxes(random, len(ANCHORS)) for _ in range(2))
    result = iou_and_giou(encode_boxes(first, ANCHORS), encode_boxes(second, ANCHORS))
    expected = [(iou(a, b), giou(a, b)) for a, b in zip(first, second, strict=True)]
    np.testing.assert_allclose(np.transpose(result), expected, atol=1e-4)


def test_antialiasing_averages_noise_away():
    noise = tf.constant(np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8))
    plain, smooth = (
        np.std(place_on_canvas(noise, (64, 64), (0.0, 0.0, 0.0), antialias=antialias).canvas)
        for antialias in (False, True)
    )
    assert plain == pytest.approx(0.29 / 2, rel=0.05)  # the mean of 4 pixels
    assert smooth == pytest.approx(0.29 / 6, rel=0.1)  # a triangle over 8×8


@given(seeds, st.integers(40, 150), st.integers(40, 150))
def test_boxes_follow_their_pixels_through_augmentation(seed, height, width):
    top, left, bottom, right = height // 5, width // 3, height * 3 // 4, width * 4 // 5
    image = np.zeros((height, width, 3), np.uint8)
    image[top:bottom, left:right] = 255
    box = tf.constant([[top, left, bottom, right]], tf.float32)
    augment = Augmentation((0.5, 2.0), flip_up_down=True)
    canvas, moved = augment(tf.constant(image), box, (64, 96), (0.0, 0.0, 0.0), [seed, 0])
    rows, columns = np.nonzero(canvas[..., 0] > 0.3)
    painted = rows.min(), columns.min(), rows.max() + 1, columns.max() + 1
    np.testing.assert_allclose(moved[0], painted, atol=1.5)


@pytest.mark.parametrize(("shape", "filled"), [((49, 98), (32, 64)), ((1000, 1), (64, 1))])
def test_canvas_keeps_the_shape_and_pads_bottom_and_right(shape, filled):
    image = tf.fill([*shape, 3], np.uint8(255))
    expected = np.broadcast_to([0.1, 0.2, 0.3], (64, 64, 3)).copy()
    expected[: filled[0], : filled[1]] = 1
    canvas = place_on_canvas(image, (64, 64), (0.1, 0.2, 0.3)).canvas
    np.testing.assert_allclose(canvas, expected, atol=1e-6)


@pytest.mark.parametrize("classes", [1, 5, 40])  # 40 gives more pairs than there are candidates
def test_soft_nms_equals_a_plain_per_class_loop(classes):
    logits = np.random.normal(-4, 2, (1, len(ANCHORS), classes)).astype("float32")
    deltas = np.random.normal(0, 0.3, (1, len(ANCHORS), 4)).astype("float32")
    outputs = {"class_logits": tf.constant(logits), "box_codes": tf.constant(deltas)}
    found = suppress_overlaps(best_candidates(outputs, ANCHORS), ANCHORS, classes, 30)

    boxes, scores = decode_boxes(deltas[0], ANCHORS).numpy(), 1 / (1 + np.exp(-logits[0]))
    for rank in range(30):
        anchor, index = np.unravel_index(scores.argmax(), scores.shape)
        assert found["classes"][0, rank] == index
        assert found["scores"][0, rank].numpy() == pytest.approx(scores[anchor, index], abs=1e-4)
        np.testing.assert_allclose(found["boxes"][0, rank], boxes[anchor], atol=1e-4)
        scores[:, index] *= [np.exp(-(iou(box, boxes[anchor]) ** 2) / 0.5) for box in boxes]
        scores[anchor, index] = 0


def test_a_minimum_score_changes_no_detection_that_reaches_it():
    logits = tf.random.normal([1, len(ANCHORS), 3], -4, 2)
    outputs = {"class_logits": logits, "box_codes": tf.random.normal([1, len(ANCHORS), 4], 0, 0.3)}
    candidates = best_candidates(outputs, ANCHORS)
    whole = suppress_overlaps(candidates, ANCHORS, 3, 30)
    cut_short = suppress_overlaps(candidates, ANCHORS, 3, 30, whole["scores"][0, 9])
    assert 10 <= cut_short["count"][0] < 30
    for name in "boxes", "scores", "classes":
        np.testing.assert_allclose(cut_short[name][0, :10], whole[name][0, :10], 1e-6)

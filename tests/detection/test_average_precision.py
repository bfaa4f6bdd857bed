"""The sweep's evaluator against pycocotools, which `CocoScores` runs."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_advrobust.detection.data.formats.coco import read_coco
from keras_advrobust.detection.data.samples import DetectionSet, LabelledImage
from keras_advrobust.detection.metrics import SCORES, AveragePrecision, CocoScores


def assert_equals_pycocotools(dataset, found, counts):
    """An image that counts n times is given to pycocotools n times."""
    rows = np.repeat(np.arange(len(dataset)), counts)
    repeated = dataclasses.replace(dataset, images=[dataset.images[row] for row in rows])
    expected = CocoScores(repeated, [found[row] for row in rows]).as_metrics()["clean"]
    scores = AveragePrecision(dataset, found)(np.array([counts], np.float32))
    np.testing.assert_allclose(
        [scores[name].item() for name in SCORES],
        np.array([expected[name] for name in SCORES], float),
        atol=1e-6,
        rtol=0,
    )


def grid_boxes(random, count):
    """On so coarse a grid, IoUs tie with each other and with the thresholds."""
    corners = random.integers(0, 3, (count, 2))
    return np.hstack([corners, corners + random.integers(2, 5, (count, 2))]).astype(np.float32)


@given(st.integers(0, 2**32), st.sampled_from([3, 12, 260]))
def test_ties_crowds_empty_images_and_over_100_detections_of_a_class(seed, most):
    random, images, found = np.random.default_rng(seed), [], []
    for _ in range(4):
        count = random.integers(8)
        classes, crowd = random.integers(2, size=count), random.random(count) < 0.2
        images.append(
            LabelledImage("", "", grid_boxes(random, count), classes, crowd, np.ones(count))
        )
        count = random.integers(most)
        scores, classes = random.integers(1, 9, count) / 8, random.integers(2, size=count)
        found.append({"boxes": grid_boxes(random, count), "scores": scores, "classes": classes})
    dataset = DetectionSet("set", {1: "a", 2: "b", 3: "absent"}, images, None)
    assert_equals_pycocotools(dataset, found, [1, 1, 1, 1])


@pytest.mark.parametrize("file", ["instances_val2017.json", "instances_minimal_keys.json"])
def test_real_annotations_whole_and_resampled(shared, file):
    dataset = read_coco(shared / "data/detection/coco_val2017/annotations" / file)
    assert any(image.crowd.any() for image in dataset.images)
    random, found = np.random.default_rng(0), []
    for image in dataset.images:
        boxes = np.repeat(image.boxes, 3, 0)
        boxes += random.normal(0, 0.07, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        classes = np.repeat(image.classes, 3)
        found.append({"boxes": boxes, "scores": random.random(len(boxes)), "classes": classes})
    assert_equals_pycocotools(dataset, found, np.ones(len(dataset), int))
    assert_equals_pycocotools(dataset, found, random.poisson(1, len(dataset)))

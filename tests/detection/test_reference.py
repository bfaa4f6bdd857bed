"""Parity with Google's EfficientDet, on a checkpoint and outputs that it produced."""

import contextlib
import functools

import numpy as np
import pytest
import tensorflow as tf

import keras_advrobust
from keras_advrobust.cli import main
from keras_advrobust.detection import DetectionLoss, EfficientDet, assign_targets
from keras_advrobust.detection.data.formats.coco import read_coco
from keras_advrobust.detection.inference import best_candidates, suppress_overlaps
from keras_advrobust.detection.models.pretrained import from_google_checkpoint
from keras_advrobust.errors import UserError
from keras_advrobust.layers import fused

CHECKPOINT = "reference/efficientdet-d0-random.tar.gz"


@pytest.fixture(scope="module")
def expected(shared):
    return dict(np.load(shared / "reference/efficientdet-d0-outputs.npz"))


@pytest.fixture(scope="module")
def detector(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    flags = [f"--checkpoint={shared / CHECKPOINT}", "--normalization=advprop"]
    assert main(["import_weights", "--gin_file=d0_tg.gin", f"--model_dir={folder}", *flags]) == 0
    return keras_advrobust.load(folder)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def targets_for(expected):
    per_image = [
        assign_targets(expected["anchors"], boxes, ids - 1)
        for boxes, ids in zip(expected["gt_boxes"], expected["gt_class_ids"], strict=True)
    ]
    return tf.nest.map_structure(lambda *rows: tf.stack(rows), *per_image)


def test_anchors_and_targets(detector, expected):
    assert_close(detector.network.anchors((128, 192)), expected["anchors"])
    targets = targets_for(expected)
    np.testing.assert_array_equal(targets["classes"], expected["class_targets"])
    assert_close(targets["boxes"], expected["box_targets"])


def run(network, images, targets):
    images = tf.constant(images, tf.float32)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(images)
        results = network(images)
        normalizer = 1 + DetectionLoss().count_positives(targets)
        losses = [loss / normalizer for loss in DetectionLoss(box_weight=1)(results, targets)]
    for name, loss in zip(("class_loss", "box_loss"), losses, strict=True):
        results[name] = np.sum(loss)
        results[f"{name}_gradient"] = tape.gradient(loss, images) / 2  # for inputs in [-1, 1]
    return results


@pytest.mark.parametrize("scope", [contextlib.nullcontext, fused.fast_gradients])
def test_outputs_losses_and_input_gradients(detector, expected, scope):
    # In the second image, two values in one pooling window differ by 4e-8, so the processor's
    # rounding decides which gets the gradient. Jitter of one rounding step reaches both sides.
    images = expected["images"] / 255
    for attempt in range(12):
        jitter = np.random.uniform(-1e-7, 1e-7, images.shape) if attempt else 0
        with scope():
            results = run(detector.network, images + jitter, targets_for(expected))
        errors = {
            name: np.abs(value - expected[name]).max() / np.abs(expected[name]).max()
            for name, value in results.items()
        }
        if max(errors.values()) < 1e-4:
            break
    assert max(errors.values()) < 1e-4, errors


def test_best_detections(expected):
    outputs = {name: tf.constant(expected[name]) for name in ("class_logits", "box_codes")}
    anchors, classes = expected["anchors"], outputs["class_logits"].shape[-1]
    found = suppress_overlaps(best_candidates(outputs, anchors), anchors, classes, 100)
    # Further down, the scores have decayed by an IoU that Google's NumPy code widens by a pixel.
    assert_close(found["boxes"][:, :3], expected["detection_boxes"][:, :3])
    np.testing.assert_array_equal(
        found["classes"][:, :3] + 1, expected["detection_class_ids"][:, :3]
    )
    np.testing.assert_allclose(found["scores"], expected["detection_scores"], atol=0.01)


def test_coco_names_follow_the_ids_in_coco_files(detector, shared):
    coco = read_coco(shared / "data/detection/coco_val2017/annotations/instances_val2017.json")
    assert len(detector.classes) == 90
    assert coco.classes.items() <= detector.classes.items()


def test_a_checkpoint_of_another_size_is_refused(shared):
    make_d1 = functools.partial(EfficientDet, variant="d1")
    with pytest.raises(UserError, match=r"does not fit EfficientDet d1.*efficientnet-b0"):
        from_google_checkpoint(shared / CHECKPOINT, "advprop", (64, 64), make_d1)

"""Parity with Google's EfficientDet, on a checkpoint and outputs that it produced."""

import contextlib
import functools

import numpy as np
import pytest
import tensorflow as tf

import keras_advrobust
from keras_advrobust.cli import main
from keras_advrobust.detection import DetectionLoss, EfficientDet, assign_targets
from keras_advrobust.detection.data.coco import read_coco
from keras_advrobust.detection.postprocess import select_detections
from keras_advrobust.detection.pretrained import from_google_checkpoint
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


@pytest.mark.parametrize("scope", [contextlib.nullcontext, fused.fast_gradients])
def test_outputs_losses_and_input_gradients(detector, expected, scope):
    images = tf.constant(expected["images"] / 255, tf.float32)
    with tf.GradientTape(persistent=True) as tape, scope():
        tape.watch(images)
        outputs = detector.network(images)
        class_loss, box_loss = DetectionLoss(box_weight=1)(outputs, targets_for(expected))
    for name, output in outputs.items():
        assert_close(output, expected[name])
    for name, loss in ("class_loss", class_loss), ("box_loss", box_loss):
        assert_close(np.sum(loss), expected[name])
        assert_close(tape.gradient(loss, images), 2 * expected[f"{name}_gradient"])


def test_best_detections(expected):
    outputs = {name: tf.constant(expected[name]) for name in ("class_logits", "box_codes")}
    found = select_detections(outputs, expected["anchors"])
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

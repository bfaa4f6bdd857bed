"""The parts of finetune.gin that the papers' configs do without."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.attacks.signed_gradient import track_lost_gradients
from keras_advrobust.backbones.normalization import NORMALIZATIONS, standardize
from keras_advrobust.detection import (
    DetAdvProp,
    DetectionLoss,
    EfficientDet,
    MaxMaxAttack,
    RetinaNet,
)
from keras_advrobust.detection.data.anchor_fit import fit_anchors, fit_canvas
from keras_advrobust.detection.data.samples import LabelledImage
from keras_advrobust.detection.methods.det_advprop import HeadTraining
from keras_advrobust.layers import split_norms
from keras_advrobust.training import Optimization
from tests.detection.small_training import SEEDS, SIZE, make_batch, toy_model


def labelled(size, sides=(), classes=None, crowd=False):
    boxes = np.float32([[0, 0, *pair] for pair in sides]).reshape(-1, 4)
    classes = np.int32(classes or [0] * len(boxes))
    return LabelledImage("", "", boxes, classes, np.full(len(boxes), crowd), boxes[:, 0], size)


def set_of(*images):
    return types.SimpleNamespace(images=images)


@pytest.mark.parametrize(
    ("sizes", "image_size", "canvas"),
    [
        ([(480, 640)], 224, (192, 256)),
        ([(1080, 1920)], 512, (384, 672)),
        ([(500, 500)], 512, (512, 512)),
        ([(640, 480), (480, 640)], 512, (512, 512)),
        ([(640, 480)] * 9 + [(480, 640)], 224, (256, 192)),
        ([(10, 5000)], 128, (32, 512)),
        ([(480, 640)], 40, (32, 32)),
        ([(480, 640)], (300, 100), (300, 100)),
    ],
)
def test_the_canvas_takes_the_images_shape(sizes, image_size, canvas):
    assert fit_canvas(set_of(*map(labelled, sizes)), image_size) == canvas


def test_anchors_follow_the_smallest_class_and_the_shapes():
    poles, rare = [(200, 50)] * 50, [(96, 24)] * 2  # halved on the canvas: 50 and 24 pixels
    crowd = labelled((512, 512), [(2, 200)] * 30, crowd=True)
    dataset = set_of(labelled((512, 512), poles + rare, [0] * 50 + [2] * 2), crowd)
    network, chosen = EfficientDet(3, "tiny"), EfficientDet(3, "tiny", anchor_scale=5.0)
    for each in network, chosen:
        fit_anchors(each, dataset, (256, 256))
    assert (network.anchor_scale, network.anchor_ratios) == (3, (0.25, 0.38, 0.17))
    assert (chosen.anchor_scale, chosen.anchor_ratios) == (5, (1, 2, 0.5))


@pytest.mark.parametrize(("name", "gain"), [("imagenet", 0.225 / 0.226), ("advprop", 0.45)])
def test_standardisation_leaves_the_padding_out(name, gain):
    scaling = NORMALIZATIONS[name]
    image = np.random.default_rng(0).random((5, 7, 3)) * [0.2, 0.5, 0.3] + 0.3
    canvases = np.broadcast_to(np.round(np.multiply(scaling.padding, 255)) / 255, (4, 8, 9, 3))
    canvases = canvases.astype("float32")  # the last stays empty
    canvases[:3, :5, :7] = image, image / 2 + [0.1, 0.3, 0], np.ones_like(image)
    centred = image - image.mean((0, 1))
    expected = np.zeros_like(canvases)
    expected[:2, :5, :7] = gain * centred / centred.std()
    np.testing.assert_allclose(standardize(tf.constant(canvases), scaling), expected, atol=2e-3)


def test_the_attack_leaves_ignored_padding_alone_and_does_not_count_it_as_lost():
    network = EfficientDet(3, "tiny", standardize=True)
    images, targets = make_batch(network.anchors(SIZE))
    images = tf.concat([images[:, :100], tf.ones_like(images[:, 100:]) * network.padding_color], 1)
    with track_lost_gradients() as counts:
        attack = MaxMaxAttack(losses=["total"], branch="main")
        change = attack(network, DetectionLoss(), images, targets, SEEDS).images - images
    assert not np.any(change[:, 100:])
    assert np.mean(change[:, :100] != 0) > 0.9
    assert sum(counts)[0] < 0.001


@pytest.mark.parametrize("make", [EfficientDet, RetinaNet])
def test_a_start_near_the_identity_passes_features_on(make):
    network = make(3, "tiny")
    backbone = [weight.numpy() for weight in network.backbone.weights]
    features = [tf.random.normal([2, 8, 8, 32]) for _ in range(5)]

    def correlation():
        output = network.box_head.blocks[0](features)[0]
        return np.corrcoef(np.ravel(output), np.ravel(features[0]))[0, 1]

    assert abs(correlation()) < 0.2
    network.start_near_identity()
    assert correlation() > 0.7
    np.testing.assert_equal([weight.numpy() for weight in network.backbone.weights], backbone)


@pytest.mark.slow
def test_head_training_freezes_the_backbone_and_copies_its_batch_norm(two_replicas):
    with two_replicas.scope():
        network = EfficientDet(3, "tiny")
        for norm in split_norms(network.backbone):
            norm.frozen_statistics = True
        model = HeadTraining(DetAdvProp(network))
        model.compile(Optimization("muon").build(4, 1, 1))
    parts = network.backbone, network.pyramid, network.class_head
    before = [[weight.numpy() for weight in part.weights] for part in parts]
    model.fit(
        tf.data.Dataset.from_tensors(make_batch(network.anchors(SIZE))), shuffle=False, verbose=0
    )
    changed = [
        np.mean([np.any(old != new.numpy()) for old, new in zip(olds, part.weights, strict=True)])
        for olds, part in zip(before, parts, strict=True)
    ]
    assert changed[0] == 0
    assert min(changed[1:]) > 0.8
    for norm in split_norms(network):
        main, auxiliary = norm.branches.values()
        for weight, copy in zip(main.weights, auxiliary.weights, strict=True):
            for value in (*weight.value.values, *copy.value.values):
                np.testing.assert_array_equal(value, weight.numpy())


def test_the_fast_mode_trains_on_a_lone_image_both_ways(toy_batch):
    fast, exact = (
        toy_model(execution={"micro_batch_size": 1}, adversarial_share=share) for share in (0.5, 1)
    )
    for model in fast, exact:
        model.train_step(toy_batch)
    for one, other in zip(fast.weights, exact.weights, strict=True):
        np.testing.assert_array_equal(one.numpy(), other.numpy())


def test_the_handling_of_images_is_saved_with_the_network(tmp_path):
    network = RetinaNet(2, "tiny", antialias=True, standardize=True)
    network.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.antialias, loaded.standardize) == (True, True)

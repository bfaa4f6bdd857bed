"""The KerasCV adapter and its example. `.ci/keras-cv` runs these."""

import keras
import numpy as np
import pytest
import tensorflow as tf

keras_cv = pytest.importorskip("keras_cv", reason="needs the keras-cv extra")

from examples import keras_cv_retinanet as example  # noqa: E402
from keras_advrobust.detection import MaxMaxAttack  # noqa: E402
from keras_advrobust.detection.keras_cv_adapter import KerasCVDetAdvProp  # noqa: E402
from keras_advrobust.errors import UserError  # noqa: E402
from keras_advrobust.layers import convert_to_split, split_norms  # noqa: E402
from tests.plain_keras import outputs_without_this_package  # noqa: E402

IMAGES = np.random.default_rng(0).uniform(0, 255, (3, 64, 64, 3)).astype("float32")
XYWH = [[[4, 6, 34, 30], [20, 10, 40, 50]], [], [[10, 20, 30, 36]]]


def ragged(boxes=XYWH):
    return {
        "boxes": tf.ragged.constant(boxes, tf.float32, ragged_rank=1, inner_shape=(4,)),
        "classes": tf.ragged.constant([list(range(len(rows))) for rows in boxes], tf.float32),
    }


def small_retinanet(box_format="xywh"):
    """With short heads, as KerasCV's own are large."""
    backbone = keras_cv.models.ResNetBackbone(
        stackwise_filters=[4] * 4,
        stackwise_blocks=[1] * 4,
        stackwise_strides=[1, 2, 2, 2],
        include_rescaling=True,
    )
    heads = {
        "classification_head": keras.layers.Conv2D(18, 1),
        "box_head": keras.layers.Conv2D(36, 1),
    }
    retinanet = keras_cv.models.RetinaNet(backbone, 2, box_format, **heads)
    convert_to_split(retinanet)
    return retinanet


def test_the_example_learns_and_saves_a_plain_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit, histories = KerasCVDetAdvProp.fit, []
    monkeypatch.setattr(KerasCVDetAdvProp, "fit", lambda *a, **k: histories.append(fit(*a, **k)))
    example.main()
    (history,) = histories
    assert history.history["loss"][-1] < 0.8 * history.history["loss"][0]
    assert min(history.history["attack_loss_rise"]) > 0

    loaded = outputs_without_this_package(tmp_path / "retinanet.keras", IMAGES, "keras_cv")
    for value, expected in zip(loaded, tf.nest.flatten(history.model(IMAGES)), strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-5)


@pytest.mark.parametrize(("box_format", "box_loss"), [("xywh", "smoothl1"), ("rel_yxyx", "huber")])
def test_per_image_losses_add_up_to_keras_cvs_scalar(box_format, box_loss):
    retinanet = small_retinanet(box_format)
    uncompiled = KerasCVDetAdvProp(retinanet)
    retinanet.compile(box_loss=box_loss, classification_loss="focal")
    model = uncompiled if box_loss == "smoothl1" else KerasCVDetAdvProp(retinanet)
    boxes = keras_cv.bounding_box.convert_format(ragged(), "xywh", box_format, images=IMAGES)
    boxes = keras_cv.bounding_box.to_dense(boxes)

    images, targets = model.encode((IMAGES, boxes))
    class_loss, box_loss = model.detection_loss(model.network(images), targets)
    total = np.sum(class_loss + box_loss) / model.detection_loss.count_positives(targets)
    expected = retinanet.compute_loss(IMAGES, boxes, retinanet(IMAGES), None)
    np.testing.assert_allclose(total, expected, rtol=1e-5)
    assert (box_loss.numpy() > 0).tolist() == [True, False, True]


def test_each_branch_learns_from_its_own_images():
    retinanet = small_retinanet()
    model = KerasCVDetAdvProp(retinanet, attack=MaxMaxAttack(epsilon=8))
    model.compile(keras.optimizers.SGD(0.1))
    images, targets = model.encode((IMAGES, ragged()))
    attack = model.attacks[0](model.network, model.detection_loss, images, targets, None)
    attacked = 255 * attack.images.numpy()
    assert np.abs(attacked - IMAGES).max() == pytest.approx(8, abs=1e-3)
    first_norm = retinanet.backbone.get_layer("conv1_bn")
    stem = keras.Model(retinanet.backbone.input, first_norm.input)
    means = {"main": np.mean(stem(IMAGES), (0, 1, 2))}
    means["adversarial"] = np.mean(stem(attacked), (0, 1, 2))
    assert not np.allclose(*means.values(), atol=1e-4)

    model.train_step((IMAGES, ragged()))
    for name, mean in means.items():  # the momentum starts at 0.1
        np.testing.assert_allclose(first_norm.branches[name].moving_mean, 0.9 * mean, atol=1e-5)
    for norm in split_norms(retinanet):
        main, auxiliary = (branch.gamma.numpy() for branch in norm.branches.values())
        assert (main != 1).any()
        assert (auxiliary != 1).any()
        assert (main != auxiliary).any()


def test_targeted_fit_on_two_replicas_with_batches_that_have_no_boxes(two_replicas):
    labels = keras_cv.bounding_box.to_dense(ragged([XYWH[0], XYWH[2], [], []]))
    data = {"images": IMAGES[[0, 1, 2, 0]], "bounding_boxes": labels}
    batches = tf.data.Dataset.from_tensor_slices(data).batch(2)
    with two_replicas.scope():
        model = KerasCVDetAdvProp(small_retinanet(), attack=MaxMaxAttack(targeted=True))
        model.compile("sgd")
    history = model.fit(batches, validation_data=batches, verbose=0).history
    assert history["box_loss"][0] > 0
    assert np.isfinite(history["val_loss"][0])
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_a_ragged_batch_without_any_box_has_no_positives():
    model = KerasCVDetAdvProp(small_retinanet())
    _, targets = model.encode((IMAGES, ragged([[], [], []])))
    assert model.detection_loss.count_positives(targets) == 0
    assert not np.any(targets["boxes"])


def test_an_unknown_pixel_range_is_asked_for():
    retinanet = small_retinanet()
    retinanet.backbone.include_rescaling = False
    with pytest.raises(UserError, match="value_range"):
        KerasCVDetAdvProp(retinanet)
    images, _ = KerasCVDetAdvProp(retinanet, (-1, 1)).encode((IMAGES / 127.5 - 1, ragged()))
    np.testing.assert_allclose(images, IMAGES / 255, atol=1e-6)

"""Transfer by class name, and the attacks on a detector."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from keras_advrobust.corruptions import corrupt
from keras_advrobust.detection import DetectionLoss, Detector, QualityLoss, assign_targets
from keras_advrobust.detection.coco_classes import COCO_CHANNELS
from keras_advrobust.detection.data.formats.base import Label, RawImage
from keras_advrobust.detection.data.label_checks import dataset_from_files
from keras_advrobust.detection.evaluator import DetectionEvaluator, shared_classes
from keras_advrobust.detection.inference import Inference
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Condition, EvalData
from tests.evaluation.toys import SIZE, Patches

COCO = dict(enumerate(COCO_CHANNELS, start=1))
VOC_TO_COCO_ID = {
    "aeroplane": 5, "bicycle": 2, "bird": 16, "boat": 9, "bottle": 44, "bus": 6, "car": 3,
    "cat": 17, "chair": 62, "cow": 21, "diningtable": 67, "dog": 18, "horse": 19, "motorbike": 4,
    "person": 1, "pottedplant": 64, "sheep": 20, "sofa": 63, "train": 7, "tvmonitor": 72,
}  # fmt: skip


def make_set(folder, names, images=1):
    """Each image fills the upper half of the canvas, and has a box of each class."""
    raw = []
    for index in range(images):
        pixels = np.random.default_rng(index).integers(20, 236, (8, 16, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
        labels = [Label((0, 8 * (key % 2), 8, 8 * (key % 2) + 7), key) for key in range(len(names))]
        raw.append(RawImage(str(folder / f"{index}.png"), (8, 16), labels))
    return dataset_from_files("set", dict(enumerate(names)), raw)


def canvases(inference, dataset, condition):
    batches = DetectionEvaluator(inference, dataset).batches(condition)
    return np.concatenate([batch["canvas"] for batch in batches])


def test_voc_classes_find_their_coco_channels(tmp_path):
    dataset, channels = shared_classes(make_set(tmp_path, list(VOC_TO_COCO_ID)), COCO)
    assert dataset.classes == {key: name for name, key in VOC_TO_COCO_ID.items()}
    assert [channels[index] + 1 for index in dataset.images[0].classes] == [
        *VOC_TO_COCO_ID.values()
    ]


@pytest.mark.parametrize(
    ("model", "data", "expected"),
    [
        (["sofa", "Cat", "cow"], ["cat", "couch"], {0: "couch", 1: "cat"}),
        (["couch", "sofa"], ["sofa"], {1: "sofa"}),
        (["couch"], ["couch", "sofa"], {0: "couch"}),
        (["a", "A"], ["A"], {1: "A"}),
    ],
)
def test_an_exact_name_comes_before_a_synonym(tmp_path, model, data, expected):
    dataset, channels = shared_classes(make_set(tmp_path, data), dict(enumerate(model)))
    assert (dataset.classes, channels) == (expected, list(expected))


def test_no_class_in_common_is_refused(tmp_path):
    with pytest.raises(UserError, match="matched by name"):
        shared_classes(make_set(tmp_path, ["RBC"]), COCO)


def test_real_voc_is_scored_on_its_20_classes_alone(shared):
    network = Patches(len(COCO))
    only_others = [-3.0 if key in VOC_TO_COCO_ID.values() else 9.0 for key in COCO]
    network.heads[0].bias.assign(only_others * 4)
    detector = Detector(network, COCO, SIZE, max_detections=10)
    evaluator = detector.make_evaluator(EvalData(shared / "data/detection/voc2012_100", "all"))
    assert sorted(evaluator.class_names) == list(VOC_TO_COCO_ID)
    assert sum(len(image.classes) for image in evaluator.dataset.images) == 273
    (found,) = evaluator.subset([0]).predict_all(Condition())
    assert len(found["scores"]) == 10
    assert found["scores"].max() < 0.9


def test_an_image_is_corrupted_alike_in_any_subset(tmp_path):
    dataset, condition = make_set(tmp_path, ["a"], images=6), Condition("gaussian_noise", 2)
    inference = Inference(Patches(1), SIZE, 1, 10)
    whole = canvases(inference, dataset, condition)
    np.testing.assert_array_equal(
        canvases(inference, dataset.subset([2, 5], ""), condition), whole[[2, 5]]
    )
    pixels = np.asarray(Image.open(tmp_path / "5.png"))
    expected = corrupt(pixels, "gaussian_noise", 2, condition.seed(dataset.images[5].key))
    np.testing.assert_allclose(255 * whole[5, :8], expected, atol=1e-3)


@pytest.mark.parametrize(("suffix", "terms"), [("", (0, 1)), ("_class", (0,)), ("_box", (1,))])
@pytest.mark.parametrize(
    ("name", "make_loss", "per_box"), [("focal", DetectionLoss, 1), ("quality", QualityLoss, 3)]
)
def test_attacks_raise_their_own_loss_and_leave_the_padding(
    tmp_path, suffix, terms, name, make_loss, per_box
):
    dataset, network = make_set(tmp_path, ["a", "b"]), Patches(2)
    inference, truth = Inference(network, SIZE, 2, 10, name, per_box), dataset.images[0]
    targets = assign_targets(network.anchors(SIZE), truth.boxes, truth.classes, per_box)

    def loss_of(images):
        losses = make_loss()(network(images), {k: v[None] for k, v in targets.items()})
        return sum(losses[term] for term in terms)

    clean = tf.constant(canvases(inference, dataset, Condition()))
    with tf.GradientTape() as tape:
        tape.watch(clean)
        loss = loss_of(clean)
    expected = 4 * np.sign(tape.gradient(loss, clean))
    expected[:, 8:] = 0
    condition = Condition(attack=f"fgsm{suffix}", epsilon=4)
    np.testing.assert_allclose(
        255 * (canvases(inference, dataset, condition) - clean), expected, atol=1e-3
    )

    attacked = canvases(inference, dataset, dataclasses.replace(condition, attack=f"pgd{suffix}"))
    assert 255 * np.abs(attacked - clean).max() == pytest.approx(4, abs=1e-3)
    np.testing.assert_array_equal(attacked[:, 8:], clean[:, 8:])
    assert loss_of(attacked) - loss > 0.9 * (loss_of(clean + expected / 255) - loss) > 0

"""Images with more objects than COCO's limit of 100 detections."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from keras_advrobust.detection import Detector
from keras_advrobust.detection.data.formats.coco import read_coco
from keras_advrobust.detection.data.samples import DetectionSet, LabelledImage
from keras_advrobust.detection.metrics import NAMES, AveragePrecision, CocoScores
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Condition, EvalData
from keras_advrobust.utils.terminal import log

SIZE = 120, 160
CORNERS = np.mgrid[:120:8, :160:8].reshape(2, -1).T
ANCHORS_PER_CELL = 20  # so that 5,000 candidates hold only 250 of the 300 cells


class Cells(keras.Model):
    """Finds every cell of 8 pixels that is not black, with a score that follows its brightness."""

    antialias = False
    padding_color = (0.0, 0.0, 0.0)

    def anchors(self, size):
        corners = np.mgrid[: size[0] : 8, : size[1] : 8].reshape(2, -1).T
        return np.hstack([corners, corners + 8]).repeat(ANCHORS_PER_CELL, 0).astype(np.float32)

    def call(self, images):
        levels = tf.reshape(images[:, 4::8, 4::8, 0], [tf.shape(images)[0], -1, 1])
        logits = tf.repeat(tf.where(levels > 0, 2 * levels, -20.0), ANCHORS_PER_CELL, 1)
        logits = tf.ensure_shape(logits, [None, len(self.anchors(images.shape[1:3])), 1])
        return {"class_logits": logits, "box_codes": 0 * tf.tile(logits, [1, 1, 4])}


def picture(objects):
    levels = np.where(np.arange(300) < objects, np.linspace(250, 100, 300), 0).reshape(15, 20, 1)
    return np.kron(levels, np.ones((8, 8, 3))).astype(np.uint8)


def write_set(folder, counts):
    for index, count in enumerate(counts):
        Image.fromarray(picture(count)).save(folder / f"{index}.png")
    labels = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(len(counts))],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [
            {"image_id": index, "category_id": 1, "bbox": [x, y, 8, 8]}
            for index, count in enumerate(counts)
            for y, x in CORNERS[:count].tolist()
        ],
    }
    (folder / "labels.json").write_text(json.dumps(labels))
    return folder / "labels.json"


@pytest.fixture
def detector():
    return Detector(Cells(), {1: "cell"}, SIZE)


@pytest.mark.parametrize(("objects", "limit"), [(93, None), (100, None), (101, 300), (300, 600)])
def test_the_limit_follows_the_fullest_image(objects, limit, tmp_path):
    dataset = read_coco(write_set(tmp_path, [3, objects]))
    found = [
        {"boxes": each.boxes, "classes": each.classes, "scores": np.ones(len(each.boxes))}
        for each in dataset.images
    ]
    metrics = CocoScores(dataset, found).as_metrics()["clean"]
    assert metrics.get("max_detections") == limit
    assert [metrics["AP"], metrics["AR100"]] == pytest.approx([1, 1])


def test_a_model_of_sparse_data_is_scored_on_every_object(detector, tmp_path):
    data = write_set(tmp_path, [300, 5])
    metrics = detector.evaluate(data, "all", corruptions=["pixelate"], severities=[2])
    assert [metrics["clean"][name] for name in ("AP", "AR100", "ARs")] == pytest.approx([1, 1, 1])
    assert metrics["clean"]["max_detections"] == 600
    assert metrics["intervals"]["clean"]["AP"] == pytest.approx([1, 1])
    assert metrics["corruptions"]["mean"] == pytest.approx(1)


def test_the_best_threshold_keeps_every_object(detector, tmp_path):
    detector.score_threshold = detector.score(
        read_coco(write_set(tmp_path, [300]))
    ).best_threshold()
    detector.max_detections = 600
    assert len(detector.predict(picture(300))) == 300
    served = detector.signatures()["pixels"].function(tf.constant(picture(300)[None]))
    assert served["num_detections"].numpy().tolist() == [300]


def test_a_model_of_crowded_data_keeps_to_100_on_sparse_data(tmp_path):
    detector = Detector(Cells(), {1: "cell"}, SIZE, max_detections=600)
    evaluator = detector.make_evaluator(EvalData(write_set(tmp_path, [93]), "all"))
    assert [len(found["scores"]) for found in evaluator.predict_all(Condition())] == [100]


def test_predict_says_once_that_the_limit_was_reached(detector, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    write_set(tmp_path, [99, 300, 200])
    assert [len(record["detections"]) for record in detector.predict(tmp_path)] == [99, 100, 100]
    (message,) = (record.message for record in caplog.records if record.name == log.name)
    assert "1.png reaches the model's limit of 100" in message


def test_attributes_that_are_set_later_apply(detector, tmp_path):
    data = write_set(tmp_path, [20])
    dataset = read_coco(data)
    assert len(detector.predict(picture(20))) == 20
    assert detector.score(dataset).as_metrics()["clean"]["AR100"] == 1

    detector.max_detections = 5
    assert len(detector.predict(picture(20))) == len(detector.predict(tmp_path / "0.png")) == 5
    for metrics in detector.score(dataset).as_metrics(), detector.evaluate(data, "all"):
        assert (metrics["clean"]["AR100"], metrics["clean"]["max_detections"]) == (0.25, 5)

    detector.classes, detector.image_size = {7: "spot"}, (240, 320)
    best = detector.predict(picture(1))[0]
    assert (best["class_id"], best["class_name"], best["box"]) == (7, "spot", [0, 0, 4, 4])

    detector.classes, detector.network = {1: "cell"}, Cells()
    detector.loss, detector.anchors_per_box = "quality", 3
    used = detector.make_evaluator(EvalData(data, "all")).inference
    assert (used.network, used.loss, used.anchors_per_box) == (detector.network, "quality", 3)

    detector.max_detections = 0
    with pytest.raises(UserError, match="max_detections must be a whole number"):
        detector.predict(picture(1))


@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_pycocotools_with_its_limit_raised(seed):
    """On a coarse grid, so that scores and overlaps tie, with crowd regions and every size."""
    random, images, found, truth, results = np.random.default_rng(seed), [], [], [], []

    def draw(count, image_id, entries, **fields):
        corners, sides = (
            16 * random.integers(6, size=(count, 2)),
            16 * random.integers(1, 8, (count, 2)),
        )
        classes, areas = (random.random(count) < 0.1).astype(int), sides.prod(1)
        for row in range(count):
            box = [*corners[row, ::-1].tolist(), *sides[row, ::-1].tolist()]
            entry = {"id": len(entries) + 1, "image_id": image_id, "bbox": box, "area": areas[row]}
            own = {name: values[row].item() for name, values in fields.items()}
            entries.append(entry | {"category_id": int(classes[row])} | own)
        return np.hstack([corners, corners + sides]).astype(np.float32), classes, areas

    for image_id, (objects, detections) in enumerate([(130, 360), (0, 5), (4, 0), (9, 20)]):
        crowd, scores = random.random(objects) < 0.03, random.integers(1, 30, detections) / 30
        boxes, classes, areas = draw(objects, image_id, truth, iscrowd=crowd)
        images.append(LabelledImage("", "", boxes, classes, crowd, areas))
        boxes, classes, _ = draw(detections, image_id, results, score=scores)
        found.append({"boxes": boxes, "classes": classes, "scores": scores})

    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(4)],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": truth,
    }
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluator.params.maxDets = [1, 10, 300]
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    # Its summary looks for AP under a limit of 100 alone.
    expected = [evaluator.eval["precision"][..., 0, -1].mean(), *evaluator.stats[1:]]

    dataset = DetectionSet("set", {0: "a", 1: "b"}, images, None)
    metrics = CocoScores(dataset, found).as_metrics()["clean"]
    np.testing.assert_allclose([metrics[name] for name in NAMES], expected, rtol=0, atol=1e-9)
    quick = AveragePrecision(dataset, found)(np.ones((1, 4), np.float32))
    np.testing.assert_allclose(np.concatenate([*quick.values()]), expected[:3], rtol=0, atol=1e-6)

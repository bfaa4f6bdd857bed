import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from keras_advrobust.detection.data.formats.coco import read_coco
from keras_advrobust.detection.data.samples import DetectionSet, FileSource, LabelledImage
from keras_advrobust.detection.metrics import NAMES, CocoScores

BOXES = [(0, 0, 50, 50), (50, 50, 90, 90), (0, 60, 40, 99)]


def scores_of(boxes, scores):
    areas = np.float32([2500, 1600, 1560])
    image = LabelledImage("a", "", np.float32(BOXES), np.zeros(3, int), np.zeros(3, bool), areas)
    dataset = DetectionSet("set", {7: "seen", 9: "absent"}, [image], FileSource(["a"]))
    found = {
        "boxes": np.reshape(boxes, (-1, 4)).astype(float),
        "scores": np.array(scores),
        "classes": np.zeros(len(scores), int),
    }
    return CocoScores(dataset, [found])


def test_perfect_and_absent_detections():
    perfect = scores_of(BOXES, [0.9, 0.8, 0.7]).as_metrics()["clean"]
    assert perfect["AP"] == pytest.approx(1)
    assert perfect["APs"] is None
    assert perfect["per_class"]["absent"] == {"AP": None, "AP50": None}
    nothing = scores_of([], [])
    assert nothing.as_metrics()["clean"]["AP"] == 0
    assert nothing.best_threshold() is None


def test_threshold_falls_where_f1_is_best():
    miss = (90, 0, 99, 9)
    boxes = [BOXES[0], miss, BOXES[1], miss, miss, miss, BOXES[2]]
    # F1 after each: 2/4, 2/5, 4/6, 4/7, 4/8, 4/9, 6/10.
    scores = scores_of(boxes, [0.9, 0.8, 0.7, 0.5, 0.4, 0.3, 0.2])
    assert scores.best_threshold() == pytest.approx(0.6)


def test_equals_pycocotools_on_the_original_file(shared):
    path = shared / "data/detection/coco_val2017/annotations/instances_val2017.json"
    dataset, results, found = read_coco(path), [], []
    for image, entry in zip(dataset.images, json.loads(path.read_text())["images"], strict=True):
        boxes = np.repeat(image.boxes.astype(float), 2, 0)
        boxes += np.random.normal(0, 0.07, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        classes, scores = np.repeat(image.classes, 2), np.random.rand(len(boxes))
        found.append({"boxes": boxes, "scores": scores, "classes": classes})
        for (y, x, bottom, right), index, score in zip(boxes, classes, scores, strict=True):
            box, category = [x, y, right - x, bottom - y], list(dataset.classes)[index]
            results.append(
                {"image_id": entry["id"], "category_id": category, "bbox": box, "score": score}
            )
    truth = COCO(path)
    evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    metrics = CocoScores(dataset, found).as_metrics()["clean"]
    np.testing.assert_allclose([metrics[name] for name in NAMES], evaluator.stats, atol=1e-6)

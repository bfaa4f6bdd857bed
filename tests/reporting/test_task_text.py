"""The report takes what is specific to a task from its `EvalSpec`."""

from keras_advrobust.detection import Detector
from keras_advrobust.evaluation import Request, evaluate
from keras_advrobust.reporting.report import render_report
from tests.evaluation.toys import SIZE, Patches, write_boxes


def test_a_detector_s_report_explains_its_gallery_and_its_limit(tmp_path):
    detector = Detector(Patches(2), {0: "a", 1: "b"}, SIZE, max_detections=5)
    request = Request(write_boxes(tmp_path, 4), "all", attacks="fgsm")
    page = render_report(evaluate({"a": detector}, request), "boxes")
    assert "count as found at IoU 0.5" in page
    assert "count up to 5 detections an image" in page
    assert page.count(" of 2 found, ") == 3 * 2  # images, conditions

"""A predictor with no network, and helpers that read its output."""

import json

from PIL import Image

from keras_advrobust.detection import Detector
from keras_advrobust.interfaces import Prediction

RECORD = {"height": 16, "width": 16, "detections": []}


class Scripted:
    """Before each prediction, it calls `before` with the number of those so far."""

    find_inputs = staticmethod(Detector.find_inputs)

    def __init__(self, before=lambda _: None):
        self.before, self.predicted = before, 0

    def predict_files(self, paths):
        for path in paths:
            self.before(self.predicted)
            self.predicted += 1
            yield Prediction(path, RECORD, self.draw)

    def draw(self):
        return Image.new("RGB", (16, 16))


def photos(folder, count):
    folder.mkdir(parents=True)
    for number in range(count):
        Image.new("RGB", (16, 16)).save(folder / f"{number}.jpg")
    return folder


def records(folder):
    return json.loads((folder / "predictions.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

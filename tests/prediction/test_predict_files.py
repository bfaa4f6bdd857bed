"""Folders and videos, through networks that are small enough to cost nothing."""

import json
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from keras_advrobust.classification import Preprocessing, SliceClassifier, inference
from keras_advrobust.detection import Detector
from keras_advrobust.errors import UserError
from keras_advrobust.prediction import write_predictions
from keras_advrobust.utils.terminal import log
from tests.classification.data import writers
from tests.prediction.videos import read_video, write_video


class LightMeter:
    """Finds one object, whose score is the brightness of the top left corner."""

    antialias = False
    padding_color = (0.0, 0.0, 0.0)
    traces = 0

    def anchors(self, size):
        return np.float32([[2, 2, 6, 6]])

    def __call__(self, canvases, training):
        self.traces += 1
        score = canvases[:, :1, 0, :1]
        return {"class_logits": tf.math.log(score / (1 - score)), "box_codes": score * tf.zeros(4)}


@pytest.fixture
def detector():
    return Detector(LightMeter(), {0: "light"}, (16, 16), score_threshold=0.01)


def grey(level, height=32, width=48):
    return np.full((height, width, 3), level, np.uint8)


def levels(records):
    return [255 * record["detections"][0]["score"] for record in records]


def test_a_folder_of_all_sizes_with_videos_and_bad_files(detector, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    source, output = tmp_path / "in", tmp_path / "in/out"
    for number in range(7):
        writers.write_image(source / f"a/{number}.png", grey(20 + number, 20 + number))
    writers.write_image(source / "a/6.png.jpg", grey(27, 50))
    write_video(source / "b.avi", [grey(level) for level in (50, 100, 150)], rate=5)
    bad = ["c.mp4", *(f"d{number}.jpg" for number in range(8))]  # a whole batch of them
    for name in *bad, "notes.txt", "photo.heic":
        (source / name).write_text("?")
    (source / "e.png").symlink_to("nowhere")
    writers.write_image(source / "f.png", grey(200))

    for _ in range(2):  # the second time, its own pictures lie in the folder
        with pytest.raises(UserError, match=r"c\.mp4 is damaged.* 10 of 20 inputs"):
            write_predictions(detector, source, output)
    records = json.loads((output / "predictions.json").read_text())
    assert [record["file"] for record in records if "error" in record] == [*bad, "e.png"]
    good = [record for record in records if "error" not in record]
    np.testing.assert_allclose(levels(good[:8]), range(20, 28), atol=0.01)
    np.testing.assert_allclose(levels(good[8:]), [50, 100, 150, 200], atol=3)
    assert [(r["frame"], r["seconds"]) for r in good[8:11]] == [(0, 0), (1, 0.2), (2, 0.4)]
    heights = [Image.open(path).height for path in sorted(output.glob("annotated/a/*"))]
    assert heights == [*range(20, 27), 50]
    frames, rate = read_video(output / "annotated/b.avi.mp4")
    assert (frames.shape, rate) == ((3, 32, 48, 3), 5)
    assert "photo.heic" in caplog.text
    assert "notes.txt" not in caplog.text

    assert [record for record in detector.predict(source) if record["file"][0] != "o"] == records
    assert list(detector.predict(source / "b.avi")) == good[8:11]
    assert detector.predict(source / "f.png") == detector.predict(grey(200))
    for name, message in ("c.mp4", "damaged"), ("d0.jpg", "damaged"), ("z.png", "No such file"):
        with pytest.raises(UserError, match=message):
            detector.predict(source / name)
    assert detector.network.traces == 1


def test_memory_does_not_grow_with_a_videos_length(detector, tmp_path):
    def peak(frames):
        video = write_video(tmp_path / f"{frames}.mp4", [grey(100, 240, 320)] * frames)
        tracemalloc.start()
        write_predictions(detector, video, tmp_path)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(150) < 25 * grey(0, 240, 320).nbytes
    assert len(json.loads((tmp_path / "predictions.json").read_text())) == 150


def test_a_picture_that_cannot_be_written_loses_no_prediction(
    detector, tmp_path, caplog, monkeypatch
):
    def refuse(*_):
        raise OSError("a side is too long")

    monkeypatch.setattr(log, "propagate", True)
    video = write_video(tmp_path / "a.mp4", [grey(100)] * 3)
    monkeypatch.setattr("keras_advrobust.prediction.output.video_writer", refuse)
    write_predictions(detector, video, tmp_path)
    assert len(json.loads((tmp_path / "predictions.json").read_text())) == 3
    assert "a.mp4 cannot be written" in caplog.text


def test_a_user_s_own_annotated_folder_is_not_written_to(detector, tmp_path):
    for name in "a.png", "annotated/a.png":
        writers.write_image(tmp_path / name, grey(100))
    before = (tmp_path / "annotated/a.png").read_bytes()
    with pytest.raises(UserError, match="files that keras-advrobust did not write"):
        write_predictions(detector, tmp_path, tmp_path)
    assert [path.read_bytes() for path in tmp_path.glob("annotated/*")] == [before]


def test_ct_inputs_get_the_predictions_in_a_folder_that_they_get_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "_MAX_BATCH", 4)
    layers = [keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(2)]
    model = SliceClassifier(keras.Sequential(layers), ["clear", "opacity"], Preprocessing(8))
    for number in range(5):
        writers.write_image(tmp_path / f"{number}.png", writers.texture(number))
    writers.write_nifti(tmp_path / "2.nii.gz", writers.scan(0, (15, 8, 8)))
    writers.write_series(tmp_path / "3", writers.scan(1))
    for name in "1.nii", "3.jpg":
        (tmp_path / name).write_text("?")

    records = {record.pop("file"): record for record in model.predict(tmp_path)}
    assert [name for name in records if "error" in records[name]] == ["1.nii", "3.jpg"]
    assert [name for name in records if "slices" in records[name]] == ["2.nii.gz", "3"]
    assert len(records) == 9
    for name in records.keys() - {"1.nii", "3.jpg"}:
        alone = model.predict(tmp_path / name)
        assert records[name]["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-6)
    with pytest.raises(UserError, match="is a video"):
        model.predict(write_video(tmp_path / "a.mp4", [grey(9)]))

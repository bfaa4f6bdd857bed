"""Evaluation scores the right labels on unseen inputs, and returns what it found in the data."""

import json
import logging

import numpy as np
import pytest
from PIL import Image

from keras_advrobust.classification.data.datasets import load_training_data
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.detection import DetectionTask, Detector, EfficientDet
from keras_advrobust.detection.data.datasets import open_for_evaluation
from keras_advrobust.errors import UserError
from keras_advrobust.utils.terminal import log
from tests.classification.data import writers
from tests.evaluation.toys import SIZE, Patches, brightness_model, write_boxes, write_slices


@pytest.fixture
def silent():
    level = log.level
    log.setLevel(logging.ERROR)
    yield
    log.setLevel(level)


def with_categories(folder, classes):
    """A set with one box of each class, in order."""
    path = write_boxes(folder, len(classes))
    labels = json.loads(path.read_text())
    labels["categories"] = [{"id": key, "name": name} for key, name in classes.items()]
    labels["annotations"] = [
        {"image_id": index, "category_id": key, "bbox": [0, 0, 8, 8]}
        for index, key in enumerate(classes)
    ]
    path.write_text(json.dumps(labels))
    return open_for_evaluation(path)


@pytest.mark.parametrize(
    ("model", "data", "indices"),
    [
        ({0: "0", 1: "1", 2: "2"}, {1: "0", 2: "1", 3: "2"}, [[0], [1], [2]]),
        ({0: "0", 1: "1", 2: "2"}, {0: "2", 1: "1", 2: "0"}, [[2], [1], [0]]),
        ({1: "0", 2: "1", 3: "2"}, {0: "0", 1: "1", 3: "3"}, [[0], [1], []]),
        ({1: "1", 2: "2"}, {1: "2", 2: "ace", 3: "1"}, [[1], [], [0]]),
        ({1: "1", 2: "2"}, {1: "cat", 2: "dog"}, [[0], [1]]),
        ({1: "cat", 2: "dog"}, {2: "2", 3: "3"}, [[1], []]),
    ],
)
def test_digits_are_names_unless_only_one_side_has_them(tmp_path, model, data, indices):
    matched = with_categories(tmp_path, data).with_classes(model)
    assert [image.classes.tolist() for image in matched.images] == indices


def test_digits_that_could_be_names_or_ids_are_refused(tmp_path):
    with pytest.raises(UserError, match="Digits could mean either"):
        with_categories(tmp_path, {1: "1", 2: "2"}).with_classes({1: "0", 2: "1"})


def test_renamed_copies_of_training_images_are_not_scored(tmp_path, silent):
    path = write_boxes(tmp_path, 20)
    task = DetectionTask(path, 64, make_network=lambda count: EfficientDet(count, "tiny"))
    for image in tmp_path.glob("*.png"):
        image.rename(image.with_suffix(".copy.png"))
    path.write_text(path.read_text().replace(".png", ".copy.png"))
    detector = Detector(Patches(2), {0: "a", 1: "b"}, SIZE, trained_on=task.predictor.trained_on)
    metrics = detector.evaluate(path)
    assert metrics["images"] == 3
    assert "Leaving out 17 of the 20" in metrics["problems"][0]


def test_bitmaps_that_differ_only_at_an_edge_are_not_copies(tmp_path):
    pixels = writers.texture(0).repeat(8, 0).repeat(8, 1)
    for number, name in enumerate(f"{s}/{c}/0.bmp" for s in ("train", "val") for c in "ab"):
        pixels[-1, 0] = number
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / name)
    data = load_training_data(tmp_path, Preprocessing(8))
    assert len(data.train.input_keys() | data.val.input_keys()) == 4


def test_a_damaged_image_is_left_out_of_evaluation_and_reported(tmp_path, silent):
    path = write_boxes(tmp_path, 6)
    (tmp_path / "2.png").write_bytes((tmp_path / "2.png").read_bytes()[:200])
    detector = Detector(Patches(2), {0: "a", 1: "b"}, SIZE)
    metrics = detector.evaluate(path)
    assert metrics["images"] == 5
    assert "2.png" in metrics["problems"][0]
    (tmp_path / "3.png").unlink()
    with pytest.raises(UserError, match=r"\.png"):
        detector.evaluate(path)


def test_a_ct_leak_and_a_copy_are_among_the_problems(tmp_path, silent):
    rows = ["path,label,patient,split"]
    for number, split in enumerate(["train"] * 4 + ["val"] * 2 + ["test"] * 4):
        pixels = writers.texture({7: 1, 8: 2}.get(number, number))
        if number == 7:
            pixels = pixels // 2 + np.uint8(9)
        writers.write_image(tmp_path / f"{number}.png", pixels)
        rows.append(f"{number}.png,{('dark', 'light')[number % 2]},p{number},{split}")
    (tmp_path / "index.csv").write_text("\n".join(rows))
    trained_on = load_training_data(tmp_path / "index.csv", Preprocessing(8)).train.input_keys()
    metrics = brightness_model(trained_on=trained_on).evaluate(tmp_path / "index.csv", attacks=())
    leak, copy = metrics["problems"]
    assert "2 of 4 slices in test have a near-duplicate in train" in leak
    assert "Leaving out 1 of the 4" in copy
    assert metrics["images"] == 3


def test_the_real_leak_between_blocks_is_reported(shared, silent):
    index = shared / "data/ct/sars_cov2/split_by_block.csv"
    data = load_training_data(index, Preprocessing(8))
    model = brightness_model(classes=data.class_names, trained_on=data.train.input_keys())
    problems = model.evaluate(index, attacks=())["problems"]
    assert any("40 of 479 slices in test have a near-duplicate in train" in x for x in problems)


def test_the_hint_on_unknown_labels_works(tmp_path):
    index, model = write_slices(tmp_path, ([60], [200]), ("0", "light")), brightness_model()
    with pytest.raises(UserError, match=r"{'0': 'dark'}.*renamed_classes"):
        model.evaluate(index, attacks=())
    model.renamed_classes = {"0": "dark"}
    assert model.evaluate(index, attacks=())["clean"]["accuracy"] == 1


def test_a_classifier_uses_a_network_that_is_set_later(tmp_path):
    Image.new("L", (8, 8), 140).save(tmp_path / "0.png")
    model = brightness_model(128)
    assert model.predict(tmp_path / "0.png")["class_name"] == "light"
    model.network = brightness_model(150).network
    assert model.predict(tmp_path / "0.png")["class_name"] == "dark"

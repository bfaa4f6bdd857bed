"""Run folders of release 0.1.0 predict, evaluate, export and resume as they did then."""

import json
import tarfile
from pathlib import Path

import pytest
import tensorflow as tf

import keras_advrobust
from keras_advrobust.classification import ClassificationTask, Preprocessing
from keras_advrobust.cli import main


@pytest.fixture(params=["detection", "classification"])
def stored(request, tmp_path):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / request.param


def expected(stored, name):
    return json.loads((stored / "expected.json").read_bytes())[name]


def assert_same_prediction(prediction, wanted, tolerance):
    if isinstance(wanted, dict):
        assert prediction["probabilities"] == pytest.approx(wanted["probabilities"], abs=tolerance)
        return
    assert [x["class_id"] for x in prediction] == [x["class_id"] for x in wanted] != []
    for found, known in zip(prediction, wanted, strict=True):
        assert found["score"] == pytest.approx(known["score"], abs=tolerance)
        assert found["box"] == pytest.approx(known["box"], abs=256 * tolerance)


def test_it_predicts_and_evaluates_the_same(stored):
    model, wanted = keras_advrobust.load(stored / "run"), expected(stored, "metrics")
    prediction = model.predict(stored / expected(stored, "image"))
    assert_same_prediction(prediction, expected(stored, "prediction"), 1e-4)
    metrics = model.evaluate(stored / "data", **expected(stored, "options"))
    assert metrics["images"] == wanted["images"]
    scores = {name: x for name, x in wanted["clean"].items() if isinstance(x, float)}
    assert max(scores.values()) > 0.5
    assert {name: metrics["clean"][name] for name in scores} == pytest.approx(scores, abs=1e-4)


def test_it_exports(stored):
    assert main(["export", f"--model_dir={stored}/run", f"--output={stored}/export"]) == 0
    served = tf.saved_model.load(str(stored / "export/1"))
    image, wanted = (
        (stored / expected(stored, "image")).read_bytes(),
        expected(stored, "prediction"),
    )
    prediction = served.signatures["serving_default"](tf.constant([image]))
    if isinstance(wanted, dict):
        found, known = prediction["probabilities"][0], [*wanted["probabilities"].values()]
    else:
        found = prediction["detection_scores"][0, : prediction["num_detections"][0]]
        known = [each["score"] for each in wanted]
    assert found.numpy().tolist() == pytest.approx(known, abs=1e-4)


def test_it_resumes_on_the_splits_that_it_had(stored, capsys):
    run = stored / "run"
    before = json.loads((run / "run.json").read_bytes())
    command = ["train", f"--gin_file={run}/config.gin", f"--data={stored}/data"]
    assert main([*command, f"--model_dir={run}", "--gin_params=STEPS=152"]) == 0
    assert "have changed" not in capsys.readouterr().err
    model = keras_advrobust.load(run, last=True)
    prediction = model.predict(stored / expected(stored, "image"))
    assert_same_prediction(prediction, expected(stored, "further_prediction"), 1e-3)
    assert len(model.trained_on) == len(before["trained_on"])
    metrics = model.evaluate(stored / "data", **expected(stored, "options"))
    assert metrics["images"] == expected(stored, "metrics")["images"]


@pytest.mark.parametrize("stored", ["classification"], indirect=True)
def test_a_run_that_starts_from_it_keeps_its_test_split(stored):
    task = ClassificationTask(stored / "data", Preprocessing(32), init_from=stored / "run")
    assert len(task.choices()["test_inputs"]) == expected(stored, "metrics")["images"]
    assert (len(task.training_set), len(task.validation_set)) == (34, 4)

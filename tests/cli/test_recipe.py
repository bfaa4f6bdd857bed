"""finetune.gin through the commands, with a very small network."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

import keras_advrobust
from keras_advrobust.cli import config, main
from keras_advrobust.detection.data import anchor_fit
from keras_advrobust.detection.models import pretrained

SMALL = (
    *("EfficientDet.variant='tiny'", "IMAGE_SIZE=64", "train.evaluations=1"),
    # The backbone only stands in for a pretrained one, so it has all to learn.
    *("DetectionTask.freeze_backbone_statistics=False", "DetectionTask.head_share=0.2"),
    *("Optimization.backbone_rate_factor=1", "Optimization.early_rate_factor=1"),
)


def train(folder, data, steps):
    flags = [f"--gin_params={param}" for param in (*SMALL, f"STEPS={steps}")]
    with pytest.MonkeyPatch.context() as patch:  # no download
        patch.setattr(pretrained, "from_imagenet", lambda count, _, make: make(count))
        command = ["train", "--gin_file=finetune.gin", f"--data={data}", f"--model_dir={folder}"]
        assert main([*command, *flags]) == 0


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe") / "run"
    train(folder, shapes, steps=80)
    return folder


def test_it_learns_in_two_stages_with_fitted_anchors(run):
    history = json.loads((run / "history.json").read_text())
    assert [entry["stage"] for entry in history] == ["head", "detection"]
    assert json.loads((run / "metrics.json").read_text())["clean"]["AP50"] > 0.2
    detector = keras_advrobust.load(run)
    assert (detector.loss, detector.anchors_per_box) == ("quality", 24)
    network = detector.network
    assert (network.anchor_scale, network.antialias, network.standardize) == (2, True, True)


def test_the_export_handles_images_as_the_model_does(run, shapes, tmp_path):
    assert main(["export", f"--model_dir={run}", f"--output={tmp_path}"]) == 0
    photo = f"{shapes}/test/0000.jpg"
    served = tf.saved_model.load(tmp_path / "1")
    found = served.signatures["serving_default"](tf.io.read_file(photo)[None])
    expected = [each["score"] for each in keras_advrobust.load(run).predict(photo)]
    assert expected
    np.testing.assert_allclose(found["detection_scores"][0, : len(expected)], expected, atol=1e-4)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_canvas_and_anchors(run, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(anchor_fit, "fit_canvas", lambda *_: (32, 128))
    monkeypatch.setattr(anchor_fit, "fit_anchors", lambda *_: None)
    train(shutil.copytree(run, tmp_path / "run"), shapes, steps=81)
    before, after = keras_advrobust.load(run), keras_advrobust.load(tmp_path / "run", last=True)
    assert after.image_size == before.image_size
    assert after.network.get_config() == before.network.get_config()


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("finetune", []),
        ("finetune_ntg", ["DetectionTask.fit_anchors=True"]),
    ],
)
def test_a_run_that_starts_from_it_takes_over_what_its_weights_rely_on(name, params, run, shapes):
    config.parse([name], [*SMALL, *params, f"DATA={shapes!r}", f"INIT_FROM={str(run)!r}"])
    task, source = config.experiment(), keras_advrobust.load(run).network
    assert len(task.stages) == 1
    assert task.predictor.network.get_config() == source.get_config()
    for new, old in zip(task.predictor.network.weights, source.weights, strict=True):
        np.testing.assert_array_equal(new.numpy(), old.numpy())

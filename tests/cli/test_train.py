import contextlib
import json
import math
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_advrobust
from keras_advrobust.cli import main
from keras_advrobust.detection import DetectionTask, EfficientDet
from keras_advrobust.detection.data.synthetic import generate_shapes
from keras_advrobust.layers import split_norms
from keras_advrobust.training.state import TrainingState


def checkpointed(folder):
    reader = tf.train.load_checkpoint(str(folder / "checkpoints"))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def tiny(num_classes, **options):
    return EfficientDet(num_classes, "tiny", anchor_scale=2.5, **options)


def test_a_short_run_saves_a_plain_network_that_detects(trained, shapes, tmp_path, capsys):
    assert (
        main(["evaluate", f"--model_dir={trained}", f"--data={shapes}", f"--output={tmp_path}"])
        == 0
    )
    clean = json.loads((tmp_path / "metrics.json").read_text())["clean"]
    assert clean["AP50"] > 0.5
    assert list(clean["per_class"]) == ["disc", "square", "triangle"]
    assert f"{100 * clean['AP50']:.1f}" in capsys.readouterr().out

    detector = keras_advrobust.load(trained)
    assert detector.network.count_params() == tiny(3).count_params()
    stored = json.loads((trained / "metrics.json").read_text())
    assert detector.score_threshold == stored["score_threshold"]
    assert detector.evaluate(shapes, "val")["clean"]["AP"] == pytest.approx(stored["clean"]["AP"])


def test_tensorboard_gets_losses_scores_attack_metrics_and_pictures(trained):
    def tags(name):
        return set(EventAccumulator(str(trained / name)).Reload().Tags()["tensors"])

    assert tags("train") >= {
        *("loss", "class_loss", "box_loss", "adversarial_class_loss", "adversarial_box_loss"),
        *("learning_rate", "images_per_second"),
        *("class_attack_wins", "box_attack_wins", "attack_loss_rise"),
    }
    assert tags("validation") >= {
        *("clean/AP", "clean/per_class/disc/AP", "attack/loss_rise_of_random_signs"),
        *("detections/0", "clean, adversarial, perturbation"),
    }


def test_tensorboard_starts_and_finds_the_run(trained):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program = Path(sys.executable).with_name("tensorboard")
    flags = [f"--logdir={trained}", "--host=127.0.0.1", f"--port={port}", "--load_fast=false"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    runs = []
    with subprocess.Popen([program, *flags]) as server:
        try:
            deadline = time.monotonic() + 600  # only a fault takes that long
            while len(runs) < 2 and server.poll() is None and time.monotonic() < deadline:
                time.sleep(0.5)
                with contextlib.suppress(OSError):
                    runs = json.load(opener.open(f"http://127.0.0.1:{port}/data/runs"))
        finally:
            server.terminate()
    assert sorted(runs) == ["train", "validation"]


def test_early_stopping_keeps_the_best_and_the_last(train_command, tmp_path, monkeypatch):
    scores = iter([0.1, 0.5, 0.4, 0.3, 0.9])
    monkeypatch.setattr(DetectionTask, "validate", lambda _: {"clean": {"AP": next(scores)}})
    assert main(train_command(tmp_path, "STEPS=5", "train.evaluations=5", "train.patience=2")) == 0
    stored = json.loads((tmp_path / "metrics.json").read_text())
    assert (stored["clean"]["AP"], stored["step"]) == (0.5, 2)
    assert next(scores) == 0.9
    best, last = (
        keras_advrobust.load(tmp_path, last).network.get_weights() for last in (False, True)
    )
    assert not np.array_equal(best[0], last[0])


def test_nan_stops_the_run_and_spares_the_checkpoint(
    train_command, error_of, tmp_path, monkeypatch
):
    save = TrainingState.save

    def save_and_poison(state, folder):
        save(state, folder)
        state.next_phase().model.network.box_head.projection.bias.assign([math.nan] * 36)

    monkeypatch.setattr(TrainingState, "save", save_and_poison)
    message = error_of(train_command(tmp_path, "STEPS=4", "train.evaluations=2"))
    assert "diverged at step 3" in message
    assert "LEARNING_RATE" in message
    saved = checkpointed(tmp_path)
    assert saved["step/.ATTRIBUTES/VARIABLE_VALUE"] == 2
    assert all(np.isfinite(v).all() for v in saved.values() if not isinstance(v, bytes))


def test_a_corrupt_image_is_named(train_command, error_of, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    for path in (data / "train").glob("01*.jpg"):
        path.write_bytes(path.read_bytes()[:2000])  # the header still reads
    assert "train/0100.jpg" in error_of(train_command(tmp_path / "run", data=data))


def test_a_run_is_never_overwritten(trained, train_command, error_of, tmp_path):
    before = (trained / "model.keras").read_bytes()
    settings = "STEPS=100", "train.evaluations=2"
    message = error_of(train_command(trained, *settings, "EPSILON=2", attack=True))
    assert "a different EPSILON" in message
    assert main(["train", f"--gin_file={trained}/config.gin", f"--model_dir={trained}"]) == 0
    assert (trained / "model.keras").read_bytes() == before
    other = generate_shapes(str(tmp_path / "other"), train=20, others=4)
    assert "other data" in error_of(train_command(trained, *settings, attack=True, data=other))
    (tmp_path / "thesis.txt").touch()
    assert "already in use" in error_of(train_command(tmp_path))


def test_fine_tuning_renews_only_new_class_outputs(trained, shapes, tmp_path, caplog, monkeypatch):
    data = shutil.copytree(shapes, tmp_path / "data")
    for path in (data / "annotations").iterdir():
        document = json.loads(path.read_text())
        document["categories"].append({"id": 0, "name": "star"})
        path.write_text(json.dumps(document))
    monkeypatch.setattr(keras_advrobust.utils.terminal.log, "propagate", True)
    with caplog.at_level("INFO", "keras_advrobust"):
        task = DetectionTask(data, 64, make_network=tiny, init_from=trained)
    assert "Re-initialised the class output for 1 new classes (star)" in caplog.text

    old, new = keras_advrobust.load(trained).network, task.predictor.network
    images = tf.random.uniform([1, 64, 64, 3])
    np.testing.assert_array_equal(new(images)["box_codes"], old(images)["box_codes"])
    logits = new(images)["class_logits"]
    np.testing.assert_allclose(logits[..., 1:], old(images)["class_logits"], atol=1e-5)
    np.testing.assert_allclose(new.class_head.projection.bias[::4], -math.log(99), rtol=1e-6)

    saved = safetensors.numpy.load_file(trained / "auxiliary.safetensors")
    np.testing.assert_equal({w.path: w.numpy() for w in task.model.auxiliary_weights}, saved)
    frozen = [norm for norm in split_norms(new) if norm.frozen_statistics]
    assert set(frozen) == set(split_norms(new.backbone))


def test_fine_tuning_from_a_google_checkpoint(shared, shapes):
    checkpoint = shared / "reference/efficientdet-d0-random.tar.gz"
    task = DetectionTask(shapes, 64, init_from=checkpoint, checkpoint_normalization="advprop")
    network = task.predictor.network
    assert (network.num_classes, network.padding_color) == (3, (0, 0, 0))
    fusion = [node.fusion_weights.numpy().min() for node in network.pyramid.nodes]
    assert min(fusion) < 0  # as in that checkpoint

"""A run keeps its work when its data or its files change, and says what it cannot do."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.classification import (
    ClassificationTask,
    CleanTraining,
    Curriculum,
    Preprocessing,
)
from keras_advrobust.classification.data.datasets import load_training_data
from keras_advrobust.classification.models.deit import DeiT
from keras_advrobust.detection import DetectionTask, EfficientDet
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import TrainingInputs, TrainingStage
from keras_advrobust.io.input_keys import Keys
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.training import Optimization, train
from tests.classification.data import writers
from tests.evaluation.toys import write_boxes
from tests.training.toy_task import ToyTask, checkpointed, run_toy


def write_patients(root, numbers):
    for number in numbers:
        writers.write_image(root / "ab"[number % 2] / f"p{number}/0.png", writers.texture(number))
    return root


def splits(root):
    data = load_training_data(root, Preprocessing(8))
    sets = {"train": data.train, "val": data.val, "test": data.test}
    return {x.path.parent.name: name for name, each in sets.items() for x in each.samples}


def ct_task(data):
    return ClassificationTask(
        data,
        Preprocessing(8),
        network_class=lambda *args: DeiT(*args, width=6, depth=1, patch_size=8),
        curriculum=Curriculum(clean_share=1, fast_share=0),
    )


def train_ct(data, run, epochs=1):
    task = ct_task(data)
    task.validate = lambda: {"clean": {"balanced_accuracy": 0.6}}
    task.write_summaries = lambda batch: None
    train(task, RunFolder(run), batch_size=8, epochs=epochs, evaluations=1)
    return task


def test_a_patients_split_does_not_depend_on_the_others(tmp_path):
    before = splits(write_patients(tmp_path / "here", range(300)))
    fractions = [list(before.values()).count(name) / 300 for name in ("train", "val", "test")]
    assert fractions == pytest.approx([0.7, 0.1, 0.2], abs=0.06)
    root = (tmp_path / "here").rename(tmp_path / "there")
    shutil.rmtree(root / "a/p10")
    del before["p10"]
    assert splits(write_patients(root, range(300, 320))).items() >= before.items()


def test_a_finished_run_refuses_changed_data_unless_it_is_extended(tmp_path):
    data, run = write_patients(tmp_path / "data", range(60)), tmp_path / "run"
    first = train_ct(data, run).predictor
    manifest, sample = (run / "run.json").read_bytes(), ct_task(data).training_set.samples[0].path
    train_ct(data, run)

    moved = sample.parent.rename(data / "b" / sample.parent.name)
    with pytest.raises(UserError, match=r"has finished.*changed.*init_from"):
        train_ct(data, run)
    moved.rename(sample.parent)
    write_patients(data, [60, 61])
    with pytest.raises(UserError, match="has finished"):
        train_ct(data, run)
    assert (run / "run.json").read_bytes() == manifest

    shutil.rmtree(sample.parent)
    later = train_ct(data, run, epochs=2).predictor
    assert later.validated_on >= first.validated_on
    assert later.trained_on >= first.trained_on
    assert len(later.trained_on - first.trained_on) <= 2


def test_a_finished_detector_refuses_corrected_boxes(tmp_path):
    labels, run = write_boxes(tmp_path, 20), RunFolder(tmp_path / "run")
    (tmp_path / "7.png").write_bytes((tmp_path / "7.png").read_bytes()[:200])

    def train_detector():
        task = DetectionTask(labels, 64, make_network=lambda count: EfficientDet(count, "tiny"))
        toy = ToyTask(batch_norm=False)  # in place of the detector's step, which is slow to trace
        for name in "stages", "batches", "validate", "score_path", "write_summaries":
            setattr(task, name, getattr(toy, name))
        train(task, run, batch_size=4, epochs=1, evaluations=1)

    train_detector()
    manifest = run.read_manifest()
    assert manifest["unreadable"] == [str(tmp_path / "7.png")]
    assert len(manifest["trained_on"]) + len(manifest["validated_on"]) == 19
    document = json.loads(labels.read_text())
    document["annotations"].reverse()
    labels.write_text(json.dumps(document))
    train_detector()
    document["annotations"][0]["bbox"][2] = 6
    labels.write_text(json.dumps(document))
    with pytest.raises(UserError, match="has finished"):
        train_detector()


def test_one_unreadable_slice_is_left_out_and_recorded(tmp_path):
    data = write_patients(tmp_path / "data", range(30))
    (data / "a/p4/0.png").write_bytes(b"broken")
    train_ct(data, tmp_path / "run")
    (message,) = RunFolder(tmp_path / "run").read_manifest()["unreadable"]
    assert "a/p4/0.png is damaged" in message


def test_an_input_that_vanishes_during_training_costs_no_steps(tmp_path):
    task = ToyTask()
    batches = task.batches
    missing = tf.data.Dataset.from_tensors(str(tmp_path / "gone.png")).map(tf.io.read_file)
    task.batches = lambda *args: (
        batches(*args)
        .take(3)
        .concatenate(tf.data.Dataset.zip(missing, batches(*args)).map(lambda _, x: x))
    )
    with pytest.raises(tf.errors.NotFoundError):
        run_toy(tmp_path / "run", task=task)
    assert RunFolder(tmp_path / "run").checkpoint_step() == 3


def test_a_loss_that_explodes_but_stays_finite_stops_the_run(tmp_path):
    with pytest.raises(UserError, match=r"diverged.*the loss rose.*learning_rate"):
        run_toy(tmp_path, 30, optimization=Optimization("adam", 1e3, 4))


@pytest.mark.parametrize("name", ["model.keras", "history.json"])
def test_a_truncated_file_of_a_run_is_mended(tmp_path, name):
    run = run_toy(tmp_path)
    weights, best = checkpointed(tmp_path), json.loads(run.metrics.read_bytes())
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:40])
    run_toy(tmp_path)
    assert run.load_model()[1]["task"] == "toy"
    assert json.loads(run.history.read_bytes())[-1]["step"] == 8
    assert json.loads(run.metrics.read_bytes()) == best
    np.testing.assert_equal(checkpointed(tmp_path), weights)


def test_truncated_metrics_are_reported(tmp_path):
    run_toy(tmp_path).metrics.write_text("{")
    with pytest.raises(UserError, match=r"metrics.json is damaged"):
        run_toy(tmp_path)


def test_a_detector_for_crowded_images_stores_a_higher_limit(tmp_path):
    labels = write_boxes(tmp_path, 8)
    document = json.loads(labels.read_text())
    document["annotations"] += [document["annotations"][0]] * 298
    labels.write_text(json.dumps(document))
    task = DetectionTask(labels, 64, make_network=lambda count: EfficientDet(count, "tiny"))
    assert task.predictor.metadata()["max_detections"] == 600


@pytest.mark.parametrize("name", ["gone.png", "gone.nii.gz", "gone.dcm", "gone"])
def test_an_index_may_list_one_input_that_is_gone(tmp_path, name):
    write_patients(tmp_path, range(12))
    rows = [f"{'ab'[n % 2]}/p{n}/0.png,{n % 2}" for n in range(12)]
    (tmp_path / "index.csv").write_text("\n".join(["path,label", *rows, f"{name},0"]))
    data = load_training_data(tmp_path / "index.csv", Preprocessing(8))
    assert len(data.train) + len(data.val) + len(data.test) == 12
    assert [name in message for message in data.unreadable] == [True]


def test_series_that_share_a_large_file_are_distinguished(tmp_path):
    for number in range(6):
        folder = tmp_path / "ab"[number % 2] / str(number)
        writers.write_series(folder, writers.scan(number), patient=f"p{number}")
        (folder / "viewer.pdf").write_bytes(bytes(range(256)) * 4000)
    data = load_training_data(tmp_path, Preprocessing(8))
    assert len(data.train.input_keys() | data.val.input_keys() | data.test.input_keys()) == 6


def test_a_run_whose_last_validation_failed_has_not_finished(tmp_path):
    task = ToyTask()
    task.validate = lambda: tf.io.read_file(str(tmp_path / "gone.png"))
    with pytest.raises(tf.errors.NotFoundError):
        run_toy(tmp_path, task=task, evaluations=1)
    task = ToyTask()
    task.inputs = lambda: TrainingInputs([(Keys("x", "y"), b"")], [])
    assert run_toy(tmp_path, task=task, evaluations=1).has_intact_model()


def test_a_checkpoint_with_a_value_for_each_slice_is_not_called_damaged(tmp_path):
    def task(size):
        made = ToyTask()
        model = CleanTraining(made.network)
        model.margins = model.add_weight((size,), trainable=False)
        made.stages = [TrainingStage("clean", lambda steps: model)]
        return made

    run_toy(tmp_path, task=task(10))
    with pytest.raises(UserError, match="a value for each training sample"):
        run_toy(tmp_path, 12, task=task(9))

"""CT classification through the commands."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gin
import numpy as np
import pytest
import SimpleITK as sitk
import tensorflow as tf
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_advrobust
from keras_advrobust.classification import ClassificationTask, DeiT, Preprocessing, inference
from keras_advrobust.classification.data.synthetic import generate_phantoms
from keras_advrobust.cli import config, main


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return Path(generate_phantoms(str(tmp_path_factory.mktemp("data") / "ct"), patients=96))


def train_command(folder, data, *params):
    params = "DeiT.depth=1", "ATTACK_STEPS=2", "train.evaluations=1", *params
    flags = [f"--gin_params={param}" for param in params]
    return ["train", "--gin_file=demo_cap.gin", f"--data={data}", f"--model_dir={folder}", *flags]


@pytest.fixture(scope="module")
def run(index, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "ct"
    assert main(train_command(folder, index, "STEPS=500", "EPSILON=4")) == 0
    return folder


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    base = tmp_path_factory.mktemp("serving")
    assert main(["export", f"--model_dir={run}", f"--output={base}"]) == 0
    return base / "1"


def read(path):
    return json.loads(path.read_text())


def evaluate(run, data, output, *flags):
    assert (
        main(["evaluate", f"--model_dir={run}", f"--data={data}", f"--output={output}", *flags])
        == 0
    )
    return read(output / "metrics.json")


def test_one_command_runs_the_three_stages(run):
    history = [(entry["stage"], entry["step"]) for entry in read(run / "history.json")]
    assert history == [("clean", 200), ("one-step adversarial", 400), ("CAP", 500)]
    assert read(run / "metrics.json")["stage"] == "CAP"
    assert (run / "best_clean.keras").exists()
    tags = EventAccumulator(str(run / "validation")).Reload().Tags()["tensors"]
    assert {"saliency", "attacks/pgd/balanced_accuracy", "top_class_share"} <= set(tags)


def test_evaluation_reports_attacks_studies_and_checks(run, index, tmp_path, capsys):
    flags = "--attacks=fgsm,autoattack", "--attack_steps=5", "--queries=10"
    metrics = evaluate(run, index, tmp_path, *flags)
    clean, attacked = metrics["clean"], metrics["attacks"]["autoattack"]
    assert (metrics["images"], clean["per_study"]["count"]) == (36, 12)
    assert clean["balanced_accuracy"] > 0.8
    assert clean["majority_class_rate"] == 0.5
    assert attacked.keys() == clean.keys() | {"notes"}
    assert attacked["accuracy"] <= metrics["attacks"]["fgsm"]["accuracy"] <= clean["accuracy"]
    assert attacked["accuracy"] == pytest.approx(attacked["notes"]["accuracy_after"]["square"])
    assert attacked["notes"]["epsilon"] == 4
    assert attacked["notes"]["substitutions"]
    assert "black_box" in [finding["check"] for finding in metrics["masking_checks"]]
    assert "12 studies" in capsys.readouterr().out


def write_scan(folder, slice_path):
    """The same five slices, in Hounsfield units, as a NIfTI file and as a DICOM series."""
    grey = np.asarray(Image.open(slice_path)) / 255
    hounsfield = np.stack([(grey - 0.5) * 1500 - 600 + 10 * z for z in range(5)]).astype("int16")
    (folder / "series").mkdir(parents=True)
    sitk.WriteImage(sitk.GetImageFromArray(hounsfield), folder / "scan.nii.gz")
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for z, values in enumerate(hounsfield):
        image = sitk.GetImageFromArray(values)
        tags = {
            "0008|0060": "CT",
            "0020|000d": "1.2.3",
            "0020|000e": "1.2.3.4",
            "0020|0032": f"0\\0\\{z}",
            "0020|0037": "1\\0\\0\\0\\1\\0",
        }
        for tag, value in tags.items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(folder / "series" / f"{4 - z}.dcm"))
        writer.Execute(image)
    return hounsfield


def test_dicom_nifti_and_the_hounsfield_signature_agree(
    run, index, exported, tmp_path, monkeypatch
):
    # A batch for each scan, since the rows of one batch may be rounded differently.
    monkeypatch.setattr(inference, "_MAX_BATCH", 3)
    hounsfield = write_scan(tmp_path / "in", min(index.parent.glob("test/opacity/*.png")))
    assert (
        main(["predict", f"--model_dir={run}", f"--input={tmp_path}/in", f"--output={tmp_path}"])
        == 0
    )
    nifti, dicom = read(tmp_path / "predictions.json")
    assert (nifti.pop("file"), dicom.pop("file")) == ("scan.nii.gz", "series")
    assert nifti == dicom
    assert [entry["slice"] for entry in nifti["slices"]] == [1, 2, 3]
    assert Image.open(tmp_path / "annotated/series.jpg").size == (4 * 224, 3 * 244)

    signature = tf.saved_model.load(exported).signatures["hounsfield"]
    served = signature(hounsfield=tf.cast(hounsfield[1:4], tf.float32))["probabilities"]
    expected = [list(entry["probabilities"].values()) for entry in nifti["slices"]]
    np.testing.assert_allclose(served, expected, atol=1e-5)


def test_evaluation_can_replace_the_window(run, index, tmp_path):
    for label in "clear", "opacity":
        for number, path in enumerate(sorted(index.parent.glob(f"test/{label}/*.png"))[:4]):
            write_scan(tmp_path / "data" / label / f"{label}{number}", path)
    stored = evaluate(run, tmp_path / "data", tmp_path, "--attacks=none")
    blank = evaluate(run, tmp_path / "data", tmp_path, "--attacks=none", "--window=3000,100")
    assert stored["clean"]["accuracy"] > blank["clean"]["accuracy"] == 0.5
    assert "attacks" not in stored


def test_saved_model_cli_agrees_with_predict(run, index, exported, tmp_path):
    paths = [min(index.parent.glob(f"test/{label}/*.png")) for label in ("clear", "opacity")]
    np.save(tmp_path / "input.npy", np.array([path.read_bytes() for path in paths], object))
    program = Path(sys.executable).with_name("saved_model_cli")
    flags = f"--dir={exported}", "--tag_set=serve", "--signature_def=serving_default"
    files = f"--inputs=image_bytes={tmp_path}/input.npy", f"--outdir={tmp_path}"
    subprocess.run([program, "run", *flags, *files], check=True)
    predictions = list(map(keras_advrobust.load(run).predict, paths))
    expected = [list(prediction["probabilities"].values()) for prediction in predictions]
    np.testing.assert_allclose(np.load(tmp_path / "probabilities.npy"), expected, atol=1e-5)
    names = np.load(tmp_path / "class_name.npy", allow_pickle=True)
    assert [name.decode() for name in names] == [each["class_name"] for each in predictions]


def test_a_collapse_is_reported_and_training_images_are_not_scored(
    index, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(keras_advrobust.utils.terminal.log, "propagate", True)
    folders = index.parent / "train"
    task = ClassificationTask(
        folders, Preprocessing(16), network_class=lambda *a: DeiT(*a, depth=1)
    )
    task.predictor.network.head.bias.assign([0.0, 50.0])
    metrics = task.validate()
    assert metrics["collapsed"]
    assert metrics["mean_balanced_accuracy"] == 0.5
    assert "it predicts opacity for 100%" in caplog.text

    moved = shutil.copytree(folders, tmp_path / "moved")
    held_out = 216 - len(task.training_set) - len(task.validation_set)
    assert task.predictor.evaluate(moved, attacks=())["images"] == held_out


def test_plain_training_chooses_its_model_by_clean_accuracy(index, tmp_path):
    command = [*train_command(tmp_path, index, "STEPS=60"), "--gin_file=baselines/plain.gin"]
    assert main(command) == 0
    metrics = read(tmp_path / "metrics.json")
    assert read(tmp_path / "history.json")[-1]["score"] == metrics["clean"]["balanced_accuracy"]
    assert metrics["clean"]["balanced_accuracy"] != metrics["mean_balanced_accuracy"]


def test_an_index_may_be_a_link_into_a_store(index, tmp_path):
    linked = shutil.copytree(index.parent, tmp_path / "ct") / index.name
    linked.symlink_to(linked.rename(tmp_path / "blob"))
    command = train_command(tmp_path / "run", linked, "STEPS=1")
    assert main([*command, "--gin_file=baselines/plain.gin"]) == 0
    assert read(tmp_path / "run/run.json")["classes"] == ["clear", "opacity"]


def test_only_the_slices_that_chose_the_model_draw_a_warning(run, index):
    model = keras_advrobust.load(run)
    for split, is_warned in ("val", True), ("test", False):
        problems = model.evaluate(index, split, attacks=())["problems"]
        assert any("optimistic" in problem for problem in problems) == is_warned


def test_check_data_fails_on_a_set_that_training_would_refuse(index, error_of, tmp_path):
    folders = shutil.copytree(index.parent / "test", tmp_path / "ct")
    (folders / "clear/broken.png").write_bytes(b"no image")
    assert "1 of the inputs cannot be read" in error_of(["check_data", f"--data={folders}"])


def test_a_longer_run_extends_only_the_last_stage(run, index, error_of, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    assert main(train_command(folder, index, "STEPS=505", "EPSILON=4")) == 0
    manifest = read(folder / "run.json")
    assert (manifest["stage_steps"], manifest["further_steps"]) == ([200, 200, 100], [5])
    assert read(folder / "history.json")[-1]["step"] == 505
    assert "stages do not suit" in error_of(train_command(folder, index, "STEPS=9000", "EPSILON=4"))


def test_check_data_tells_the_tasks_apart(index, shapes, capsys):
    for data, expected in (index, 288), (index.parent, 288), (shapes, 224):
        assert main(["check_data", f"--data={data}", "--json"]) == 0
        summary = json.loads(capsys.readouterr().out)
        assert (summary["images"], "boxes" in summary) == (expected, data == shapes)


def test_check_data_does_not_take_unknown_box_labels_for_classes(index, error_of, tmp_path):
    shutil.copytree(index.parent / "test/clear", tmp_path / "images")
    assert "neither box labels" in error_of(["check_data", f"--data={tmp_path}"])


def test_flags_of_the_other_task_are_refused(run, trained, shapes, error_of, tmp_path):
    output = f"--output={tmp_path}"
    export = ["export", f"--model_dir={run}", output, "--score_threshold=0.5"]
    assert "only to detectors" in error_of(export)
    evaluation = ["evaluate", f"--model_dir={trained}", f"--data={shapes}", output, "--window=lung"]
    assert "--window does not apply" in error_of(evaluation)


@pytest.mark.parametrize(
    ("overlay", "expected"),
    [
        ("ablations/trades_kl_kl", (False, False, "kl", "kl")),
        ("ablations/trades_se_se", (False, False, "se", "se")),
        ("ablations/trades_kl_se", (False, False, "kl", "se")),
        ("ablations/trades_se_kl", (False, False, "se", "kl")),
        ("ablations/cap_kl_kl", (True, True, "kl", "kl")),
        ("ablations/cap_se_se", (True, True, "se", "se")),
        ("ablations/cap_kl_se", (True, True, "kl", "se")),
        ("ablations/filter", (True, False, "kl", "kl")),
        ("ablations/filter_noise", (True, True, "kl", "kl")),
        ("cap_deit", (True, True, "se", "kl")),
    ],
)
def test_each_row_of_the_papers_tables_is_an_overlay(overlay, expected):
    config.parse(["cap_deit.gin", f"{overlay}.gin"], [])
    cap = gin.get_configurable("CAP")(DeiT(2, 16, width=6, depth=1))
    assert (cap.use_filter, cap.use_noise, cap.outer_distance, cap.inner_distance) == expected

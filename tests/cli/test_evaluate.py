"""Detectors through `evaluate`."""

import json
import shutil

import pytest

from keras_advrobust.cli import main
from keras_advrobust.detection.evaluator import DetectionEvaluator


def test_two_runs_are_swept_compared_and_resumed(trained, shapes, tmp_path, monkeypatch, capsys):
    twin, data = shutil.copytree(trained, tmp_path / "twin"), tmp_path / "data"
    shutil.copytree(shapes, data)
    command = [
        *("evaluate", f"--model_dir={trained}", f"--model_dir={twin}", f"--output={tmp_path}"),
        *(f"--data={data}", "--max_images=7", "--corruptions=gaussian_noise", "--severities=1,5"),
    ]
    assert main(command) == 0
    text = (tmp_path / "metrics.json").read_text()
    metrics = json.loads(text)
    first = metrics["models"][metrics["baseline"]]
    assert (first["images"], first["available_images"]) == (7, 12)
    assert first["corruptions"]["cells"]["gaussian_noise"]["5"]["AP"] < first["clean"]["AP"]
    low, high = first["intervals"]["clean"]["AP"]
    assert low < first["clean"]["AP"] < high
    assert metrics["differences"]["twin"]["corruptions"]["mean"] == {"value": 0, "interval": [0, 0]}
    curve = first["clean"]["precision_recall"]["IoU 0.5"]
    assert sum(curve) / 101 == pytest.approx(first["clean"]["AP50"], abs=1e-4)
    report, clean_ap = (
        (tmp_path / "report.html").read_text("utf-8"),
        f"{100 * first['clean']['AP']:.1f}",
    )
    assert clean_ap in report
    assert clean_ap in capsys.readouterr().out
    assert "A quick look: 7 of the 12" in report

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(DetectionEvaluator, "score", stop)
    monkeypatch.setattr("keras_advrobust.reporting.report.render_report", lambda *_: "")
    assert main(command) == 0
    assert (tmp_path / "metrics.json").read_text() == text
    for image in data.glob("test/*.jpg"):
        content = bytearray(image.read_bytes())
        content[30] += 1  # in the quantisation table, far from what `input_keys` reads
        image.write_bytes(content)
    assert main(command) == 130


@pytest.mark.slow
def test_an_attack_lowers_ap_and_has_the_clean_keys(trained, shapes, tmp_path):
    paths = f"--model_dir={trained}", f"--data={shapes}", f"--output={tmp_path}"
    flags = "--attacks=pgd", "--attack_steps=4", "--epsilon=16", "--budgets=0"
    assert main(["evaluate", *paths, *flags]) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    clean, attacked = metrics["clean"], metrics["attacks"]["pgd"]
    assert attacked.keys() == clean.keys() | {"notes"}
    assert attacked["AP"] < clean["AP"] / 2
    assert metrics["budgets"]["pgd"]["0"]["AP"] == clean["AP"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--severities=high", "--severities"),
        ("--attacks=apgd", "only fgsm"),
        ("--epsilon=2", "needs an attack"),
        ("--shifted=/no/such/set", "/no/such/set"),
    ],
)
def test_mistakes(trained, shapes, tmp_path, error_of, flag, message):
    paths = f"--model_dir={trained}", f"--data={shapes}", f"--output={tmp_path}"
    assert message in error_of(["evaluate", *paths, flag])
    assert not list(tmp_path.iterdir())

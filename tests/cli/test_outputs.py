"""What the commands leave in their output folders, with models that cost nothing."""

import json
import signal

import pytest

import keras_advrobust
from keras_advrobust.classification.evaluator import ClassificationEvaluator
from keras_advrobust.cli import main
from keras_advrobust.io.folders import visible_files
from keras_advrobust.serving import saved_model
from tests.evaluation.toys import brightness_model, write_slices
from tests.prediction.scripted import Scripted, contents, photos, records


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def command(tmp_path, out, monkeypatch):
    """Builds the arguments of a command whose run folder holds `model`."""

    def build(name, model, *flags):
        monkeypatch.setattr(keras_advrobust, "load", lambda *_: model)
        return [name, f"--model_dir={tmp_path / 'run'}", f"--output={out}", *flags]

    return build


@pytest.fixture
def evaluate(command, tmp_path):
    index = write_slices(tmp_path / "data", ([60, 110], [130, 200]))
    return command("evaluate", brightness_model(), f"--data={index}", "--attacks=none")


def send(number):
    assert callable(signal.getsignal(number)), "the signal would end the process on the spot"
    signal.raise_signal(number)


def visible(folder):
    return [place / name for place, names in visible_files(folder) for name in names]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("report.html", "<h1>My report</h1>"),
        ("metrics.json", '{"step": 100, "clean": {"AP": 0.5}}'),
        ("metrics.json", "[1, 2]"),
        ("metrics.json", "AP = 50"),
        ("cells/red.png", "a blood cell"),
        ("run.json", "{}"),
    ],
)
def test_evaluate_refuses_a_user_s_file_at_once(
    evaluate, out, error_of, monkeypatch, name, content
):
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text(content)
    monkeypatch.setattr(
        ClassificationEvaluator, "score", lambda *_: pytest.fail("work has started")
    )
    assert ("run folder" if name == "run.json" else name) in error_of(evaluate)
    assert contents(out) == {out / name: content.encode()}


def test_evaluate_replaces_its_own_output_until_it_is_edited(evaluate, out, error_of):
    assert main(evaluate) == 0
    assert not visible(out)
    assert main([*evaluate, "--max_images=3"]) == 0
    for hidden in out.glob(".*"):  # the first release wrote none
        hidden.unlink()
    assert main([*evaluate, "--max_images=2"]) == 0
    assert json.loads((out / "metrics.json").read_text())["images"] == 2
    report = (out / "report.html").read_text("utf-8")
    assert "2 of the 4" in report
    (out / "report.html").write_text(f"{report}<p>My conclusions</p>", "utf-8")
    assert "has been changed" in error_of(evaluate)


def test_a_mistake_leaves_no_name_claimed(evaluate, out, error_of):
    assert "needs an attack" in error_of([*evaluate, "--epsilon=2"])
    assert not list(out.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_keeps_predict_s_finished_records(command, tmp_path, out, capsys, number):
    def stop_twice(predicted):
        if predicted == 2:
            try:
                send(number)
            finally:
                send(number)

    # A test runner may have been started with some of them ignored.
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, usual)
    try:
        source = photos(tmp_path / "in", 5)
        assert main(command("predict", Scripted(stop_twice), f"--input={source}")) == 128 + number
    finally:
        assert signal.signal(number, before) == usual
    assert ["detections" in record for record in records(out)] == [True, True, False]
    assert "partial" in capsys.readouterr().err
    assert not list(out.rglob(".partial-*"))


def test_export_leaves_no_draft_and_no_data(command, out, monkeypatch):
    def write(network, signatures, folder):
        folder.mkdir()
        (folder / "saved_model.pb").touch()

    monkeypatch.setattr(saved_model, "write_saved_model", write)
    monkeypatch.setattr(saved_model, "require_stock_operations", lambda _: None)
    monkeypatch.setattr(saved_model, "require_agreement", lambda *_: None)
    (out / ".partial-k2x9_abc/model").mkdir(parents=True)
    arguments = command("export", brightness_model())
    assert main(arguments) == 0
    monkeypatch.setattr(saved_model, "require_agreement", lambda *_: send(signal.SIGTERM))
    assert main(arguments) == 128 + signal.SIGTERM
    assert list(out.iterdir()) == [out / "1"]
    assert not visible(out)

import importlib
from pathlib import Path

import pytest

from keras_advrobust.cli import config


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "studies")
    return importlib.import_module


@pytest.fixture
def parsed(load, monkeypatch):
    """Makes a study parse each run's config instead of training it. Holds them by run."""
    configs = {}

    def parse(study, name, tool, *flags, until=None):
        files, params = (
            [flag.removeprefix(start) for flag in flags if flag.startswith(start)]
            for start in ("--gin_file=", "--gin_params=")
        )
        configs[name] = config.parse(files, params)

    monkeypatch.setattr(load("runner").Study, "command", parse)
    return configs


def test_each_run_on_bccd_has_a_valid_config_of_its_own(load, parsed, tmp_path):
    bccd = load("bccd")
    runs = tuple(dict.fromkeys((*bccd.TUNED, *bccd.TESTED)))
    bccd.train_all(load("runner").Study(tmp_path, tmp_path, jobs=1), runs)
    assert len(set(parsed.values())) == len(runs)
    assert repr(str(tmp_path / "runs/ntg")) in parsed["ntg_then_autoaugment"]


def test_each_training_of_the_recipe_study_has_a_valid_config_of_its_own(load, parsed, tmp_path):
    recipe = load("recipe")
    for name in recipe.TRAININGS:
        recipe.train(load("runner").Study(tmp_path, tmp_path), f"cards-{name}-1")
    assert len(set(parsed.values())) == len(recipe.TRAININGS)
    assert "IMAGE_SIZE = (256, 192)" in parsed["cards-plain-1"]
    assert all("SEED = 1" in text for text in parsed.values())


def test_each_ct_method_goes_on_from_the_same_warm_start(load, parsed, tmp_path):
    ct = load("ct")
    for name in ct.METHODS:
        ct.train(load("runner").Study(tmp_path, tmp_path), f"slice_{name}")
    assert len(set(parsed.values())) == len(ct.METHODS)
    start = f"INIT_FROM = {str(tmp_path / 'runs/slice_warm_start')!r}"
    assert all(start in text for text in parsed.values())


def test_only_failed_and_changed_commands_run_again(load, monkeypatch, tmp_path):
    runner = load("runner")
    monkeypatch.setattr(runner, "TOOLS", tmp_path)
    (tmp_path / "echo.py").write_text("import sys; print(sys.argv[1]); sys.exit('no' in sys.argv)")
    study = runner.Study(tmp_path, tmp_path)
    for flag in "first", "first", "second", "second":
        study.command("run", "echo", flag)
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"echo-run\.log"):
            study.command("run", "echo", "no")
    assert (tmp_path / "logs/echo-run.log").read_text().split() == ["first", "second", "no", "no"]


def test_a_run_s_time_is_the_processor_time_of_all_its_commands(load, monkeypatch, tmp_path):
    runner = load("runner")
    monkeypatch.setattr(runner, "TOOLS", tmp_path)
    (tmp_path / "train.py").write_text("import time\nwhile time.process_time() < 0.2: pass")
    study = runner.Study(tmp_path, tmp_path)
    for flag in "first", "second":
        study.command("run", "train", flag)
    assert 60 * study.minutes("run") >= 0.39


def test_a_command_is_stopped_when_it_prints_the_given_text(load, monkeypatch, tmp_path):
    runner = load("runner")
    monkeypatch.setattr(runner, "TOOLS", tmp_path)
    script = "import time\nprint('one\\ntwo', flush=True)\ntime.sleep(60)\nprint('three')"
    (tmp_path / "train.py").write_text(script)
    runner.Study(tmp_path, tmp_path).command("run", "train", until="two")
    assert (tmp_path / "logs/train-run.log").read_text().split() == ["one", "two"]
    assert (tmp_path / "logs/train-run.done").exists()

import importlib
import json
import subprocess
import sys
from pathlib import Path

import gin
import pytest

import keras_advrobust
from keras_advrobust.cli import COMMANDS, config, main
from keras_advrobust.detection.models.efficientdet import VARIANTS

TOOLS = Path(__file__).parents[2] / "tools"
MAIN = "-c", "import sys, keras_advrobust.cli as cli; sys.exit(cli.main())"


@pytest.mark.parametrize("name", sorted(path.name for path in config.SHIPPED.glob("*.gin")))
def test_every_config_has_the_common_macros_and_reads_back(name, tmp_path):
    text = config.parse([name], [])
    for macro in "IMAGE_SIZE", "BATCH_SIZE", "EPOCHS", "STEPS", "SEED":
        assert f"\n{macro} = " in text
    (tmp_path / "config.gin").write_text(text)
    assert config.parse([str(tmp_path / "config.gin")], []) == text


@pytest.mark.parametrize("mode", ["vanilla", "tg", "ntg"])
@pytest.mark.parametrize("size", range(6))
def test_paper_configs_match_their_names(size, mode):
    config.parse([f"gin_configs/d{size}_{mode}.gin"], [])
    assert gin.query_parameter("EfficientDet.variant") == f"d{size}"
    assert config.macro("IMAGE_SIZE") == VARIANTS[f"d{size}"].image_size
    attack = gin.get_bindings("DetAdvProp")["attack"]
    expected = None if mode == "vanilla" else (1, mode == "tg")
    assert (attack and (attack.epsilon, attack.targeted)) == expected


def test_an_include_is_sought_in_the_working_folder_then_beside_the_config(tmp_path, monkeypatch):
    def epsilon(name):
        config.parse([name], [])
        return config.macro("EPSILON")

    def write_overlay(folder, value):
        (folder / "base").mkdir(parents=True)
        text = (config.SHIPPED / "base/ntg.gin").read_text()
        (folder / "base/ntg.gin").write_text(f"{text}\nEPSILON = {value}\n")

    monkeypatch.chdir(tmp_path)
    write_overlay(tmp_path / "configs", 2)
    (tmp_path / "configs/mine.gin").write_text("include 'd0_ntg.gin'")
    assert epsilon("configs/mine.gin") == 2
    assert epsilon("d0_ntg.gin") == 1  # the earlier config's folder is forgotten
    write_overlay(tmp_path, 3)
    assert epsilon("configs/mine.gin") == 3


def test_a_setting_can_be_bound_past_its_macro():
    config.parse(["d0_ntg.gin"], ["MaxMaxAttack.epsilon=2"])
    assert gin.get_bindings("DetAdvProp")["attack"].epsilon == 2


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--gin_params=EPOCH=3", "Did you mean EPOCHS?"),
        ("--gin_params=MaxMaxAtack.epsilon=2", "Did you mean MaxMaxAttack?"),
        ("--gin_params=EfficientDet.varient='d1'", "Did you mean variant?"),
        ("--gin_params=INIT_FROM=runs/a", "text values in quotes"),
        ("--gin_params=IMAGE_SIZE=(1,2,3)", "IMAGE_SIZE must be"),
        ("--gin_params=include 'base/d9.gin'", "base/d9.gin. Searched the working folder, "),
        ("--gin_file=d4_ngt.gin", "Did you mean d4_"),
        ("--gin_file=baselines/trades.gin", "the config uses no Curriculum"),
        ("--gin_params=RetinaNet.anchor_scale=2", "the config uses no RetinaNet"),
        ("--data=nowhere", "nowhere does not exist"),
        ("--date=nowhere", "Did you mean: data"),
        ("--gin_params=SEED=1", "unzip all three in data/coco"),
    ],
)
def test_a_mistake_gets_one_message(flag, expected, error_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert expected in error_of(["train", "--gin_file=gin_configs/d4_ntg.gin", flag])
    assert not list(tmp_path.iterdir())


def test_weights_are_not_imported_under_a_classifier_s_config(error_of, tmp_path):
    flags = ["--checkpoint=d0.tar.gz", "--normalization=advprop", f"--model_dir={tmp_path}"]
    assert "not a detector's" in error_of(["import_weights", "--gin_file=cap_deit.gin", *flags])


def test_a_run_folder_from_the_future_or_from_nowhere_is_refused(error_of, tmp_path):
    assert "does not exist" in error_of(["export", f"--model_dir={tmp_path}/x", "--output=y"])
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    assert "Upgrade" in error_of(["export", f"--model_dir={tmp_path}", "--output=y"])


def output_without_tensorflow(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "tensorflow" not in result.stderr
    return result.stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_help_does_not_import_tensorflow(command):
    assert "  --" in output_without_tensorflow(TOOLS / f"{command}.py", "--help")


def test_the_top_level_help_describes_each_command():
    lines = [line.split(None, 1) for line in output_without_tensorflow(*MAIN, "--help").split("\n")]
    for command in COMMANDS:
        summary = importlib.import_module(f"keras_advrobust.cli.{command}").__doc__.split("\n")[0]
        assert summary.endswith(".")
        assert [command, summary] in lines
    assert main(["trian"]) == 2


def test_the_version_is_that_of_setup_py():
    version = keras_advrobust.__version__
    assert output_without_tensorflow(*MAIN, "--version") == f"keras-advrobust {version}\n"
    assert output_without_tensorflow(TOOLS.parent / "setup.py", "--version") == f"{version}\n"


def test_benchmark_prints_one_json_line(capsys):
    assert main(["benchmark", "vanilla", "--model=tiny", "--size=32", "--repeats=1"]) == 0
    timings = json.loads(capsys.readouterr().out)
    assert timings["first_s"] > timings["median_s"] > 0
    assert timings["peak_mb"] > 0

"""The library's messages name Python arguments, and the commands show flags and gin macros."""

import ast
import importlib
import json
import re
from pathlib import Path

import pytest
from absl import flags

import keras_advrobust
from keras_advrobust import attacks
from keras_advrobust.cli import COMMANDS, config, evaluate, main, messages
from keras_advrobust.detection import attacks as detector_attacks
from keras_advrobust.errors import UserError
from keras_advrobust.io.input_keys import keys_of_path
from keras_advrobust.training import fit_to_memory
from tests.evaluation.toys import brightness_model, write_slices

PACKAGE = Path(keras_advrobust.__file__).parent
MACROS = {
    name
    for file in config.SHIPPED.rglob("*.gin")
    for name in re.findall(r"^([A-Z_]+) =", file.read_text(encoding="utf-8"), re.MULTILINE)
}


def all_flags():
    for command in COMMANDS:
        values = flags.FlagValues()
        importlib.import_module(f"keras_advrobust.cli.{command}").define_flags(values)
        yield from values


def string_literals(path):
    """Docstrings are left out."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node for node in nodes if isinstance(node, ast.Constant)]
    return [node for node in constants if isinstance(node.value, str) and node not in docstrings]


@pytest.mark.parametrize(
    ("message", "command_flags", "expected"),
    [
        ("Lower `learning_rate` or `batch_size`.", [], "Lower LEARNING_RATE or BATCH_SIZE."),
        ("Set `init_from='runs/a'`.", [], "Set INIT_FROM='runs/a'."),
        ("Set `synchronized_batch_norm=True`.", [], "Set SYNC_BATCH_NORM=True."),
        ('Pass `split="all"` or a `model_dir`.', [], "Pass --split=all or a --model_dir."),
        ("`epsilon` is too large.", [], "EPSILON is too large."),
        ("`epsilon` is too large.", ["epsilon"], "--epsilon is too large."),
        ("`restarts=2` and `Detector` stay.", [], "`restarts=2` and `Detector` stay."),
        ("A bare batch_size stays.", [], "A bare batch_size stays."),
    ],
)
def test_arguments_become_flags_or_macros(message, command_flags, expected):
    assert messages.translate(message, command_flags) == expected


def test_translations_name_only_macros_and_flags_that_exist():
    assert set(messages._MACROS.values()) <= MACROS
    assert set(messages._FLAGS) <= set(all_flags())


def test_the_same_error_reads_rightly_in_python_and_in_a_command(error_of, tmp_path):
    sizes = {"measured_size": 64, "image_size": 64, "without_gpu": 1}
    with pytest.raises(UserError, match=r"^`fit_to_memory.factor` must be") as caught:
        fit_to_memory(float32=(1, 1), bfloat16=(1, 1), factor=0, **sizes)
    assert messages.translate(str(caught.value), []).startswith("MEMORY_FACTOR must be")
    command = ["train", "--gin_file=finetune_ntg.gin", f"--model_dir={tmp_path}"]
    assert error_of(command).endswith("Give yours with --data=PATH.")


def test_evaluate_writes_its_problems_with_flags(tmp_path, monkeypatch):
    index, output = write_slices(tmp_path / "data", ([60, 110], [130, 200])), tmp_path / "out"
    header, *rows = index.read_text().splitlines()
    index.write_text("\n".join([f"{header},split", *(f"{row},test" for row in rows)]))
    model = brightness_model(trained_on={keys_of_path(index.parent / "slice1.png").content})
    monkeypatch.setattr(keras_advrobust, "load", lambda *_: model)
    paths = f"--model_dir={tmp_path / 'run'}", f"--data={index}", f"--shifted={index}"
    assert main(["evaluate", *paths, f"--output={output}", "--attacks=none"]) == 0
    metrics = json.loads((output / "metrics.json").read_text())
    report = (output / "report.html").read_text("utf-8")
    for text in (
        metrics["problems"][-1],
        metrics["shifted"]["data/index.csv"]["problems"][-1],
        report,
    ):
        assert "--split=train or --split=all" in text
        assert "`" not in text


def test_the_help_lists_every_attack():
    values = flags.FlagValues()
    evaluate.define_flags(values)
    detector, ct = (set(re.findall(r"\w+", x)) for x in values["attacks"].help.split("For CT"))
    assert detector - {"For", "a", "detector", "any", "of", "and"} == set(detector_attacks.ATTACKS)
    assert ct - {"the", "default", "or", "none"} == set(attacks.ATTACKS)


def test_no_message_outside_cli_names_a_flag_a_macro_or_a_config():
    pattern = rf"--(no)?({'|'.join(all_flags())})\b|\b({'|'.join(MACROS)})\b|\w\.gin\b"
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno} {match[0]}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if not path.is_relative_to(PACKAGE / "cli")
        for node in string_literals(path)
        if node.value != "config.gin"  # a run folder's file
        and (match := re.search(pattern, node.value))
    ]
    assert not found, "\n".join(found)

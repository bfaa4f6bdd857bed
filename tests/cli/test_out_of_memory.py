import importlib

import gin
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.cli import COMMANDS

ARGUMENTS_AND_HINT = {
    "train": ("--gin_file=demo.gin", "MICRO_BATCH_SIZE"),
    "evaluate": ("--model_dir=run --data=set --output=out", "--attacks=none"),
    "predict": ("--model_dir=run --input=a.jpg --output=out", "--nopictures"),
    "export": ("--model_dir=run --output=out", "Stop other programs"),
    "check_data": ("--data=set", "Stop other programs"),
    "import_weights": (
        "--gin_file=demo.gin --checkpoint=old --normalization=imagenet --model_dir=run",
        "Stop other programs",
    ),
    "benchmark": ("vanilla", "--batch"),
}
BEYOND_ANY_MACHINE = [2**29, 2**29]


@pytest.fixture
def error_when(error_of, monkeypatch):
    """The message of a command whose work is replaced by `action`."""

    def run(command, action):
        module = importlib.import_module(f"keras_advrobust.cli.{command}")
        monkeypatch.setattr(module, "run", lambda *_: action())
        return error_of([command, *ARGUMENTS_AND_HINT[command][0].split()])

    return run


@pytest.mark.parametrize("library", [tf, np], ids=["tensorflow", "numpy"])
@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_gives_its_own_hint(error_when, command, library):
    message = error_when(command, lambda: library.ones(BEYOND_ANY_MACHINE))
    assert message.startswith("Ran out of memory.")
    assert ARGUMENTS_AND_HINT[command][1] in message


def test_it_is_recognised_from_a_graph_and_through_gin(error_when):
    def step():
        try:
            tf.function(tf.ones)(tf.constant(BEYOND_ANY_MACHINE))
        except tf.errors.OpError as error:
            gin.utils.augment_exception_message_and_reraise(error, "\n  In call to configurable")

    assert error_when("train", step).startswith("Ran out of memory.")


def test_a_full_disk_is_not_taken_for_a_lack_of_memory(error_when):
    def write():
        raise tf.errors.ResourceExhaustedError(None, None, "out/1; No space left on device")

    assert error_when("export", write) == "out/1; No space left on device"

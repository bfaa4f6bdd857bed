"""Which devices a command takes, and what it says of them."""

import contextlib
import os
import subprocess
import sys
import types
from pathlib import Path

import gin
import pytest
import tensorflow as tf

from keras_advrobust.cli import config, main, train
from keras_advrobust.cli.process import prepare_process
from keras_advrobust.distributed import gpus
from tests.distributed.fake_gpus import Driver, install_gpus

EXPORT = ["export", "--model_dir=none", "--output=out"]
PREDICT = ["predict", "--model_dir=none", "--input=none", "--output=out"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def unused_gpu(monkeypatch, tmp_path):
    install_gpus(monkeypatch)
    (device := tmp_path / "bus/0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x030200\n")
    monkeypatch.setattr(gpus, "_PCI_DEVICES", device.parent)
    return device


@pytest.mark.parametrize(
    ("driver", "hint"),
    [(Driver(), "EXTRAS=dev,gpu"), (Driver(status=803), "error 803"), (None, "NVIDIA's driver")],
)
def test_an_unused_gpu_gets_a_hint(unused_gpu, driver, hint, monkeypatch, capsys):
    monkeypatch.setattr(gpus, "_load_driver", lambda: driver)
    main(PREDICT)
    assert hint in capsys.readouterr().err
    main(EXPORT)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    main(PREDICT)
    assert "Warning" not in capsys.readouterr().err


def test_a_gpu_in_use_or_no_gpu_needs_no_hint(unused_gpu, monkeypatch):
    (unused_gpu / "vendor").write_text("0x8086\n")
    for driver in None, Driver(status=100):
        monkeypatch.setattr(gpus, "_load_driver", lambda driver=driver: driver)
        assert gpus.unused_gpu_hint() is None
    install_gpus(monkeypatch, 24)
    assert gpus.unused_gpu_hint() is None


@pytest.mark.parametrize(
    ("command", "count"),
    [
        (EXPORT, 0),
        (["check_data", "--data=none"], 0),
        (["import_weights", "--checkpoint=a", "--normalization=advprop", "--model_dir=b"], 0),
        (PREDICT, 1),
    ],
)
def test_a_command_sees_only_the_gpus_that_it_needs(command, count, monkeypatch):
    visible = install_gpus(monkeypatch, 24, 24)
    main(command)
    assert len(visible) == count


def test_gpu_memory_grows_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "false")
    prepare_process()
    assert os.environ.pop("TF_FORCE_GPU_ALLOW_GROWTH") == "false"
    prepare_process()
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        (["--gin_file=finetune_ntg.gin"], 4),
        (["--gin_file=cap_visformer.gin"], 8),
        (["--gin_file=finetune_ntg.gin", "--gin_params=train.batch_size=18"], 6),
        (["--gin_file=finetune_ntg.gin", "--gin_params=BATCH_SIZE=11"], 1),
    ],
)
def test_auto_takes_the_most_gpus_that_share_the_batch(flags, count, monkeypatch, capsys):
    visible, mirrored = install_gpus(monkeypatch, *[24] * 8), []

    def strategy(devices, **_):
        mirrored.extend(devices)
        return types.SimpleNamespace(num_replicas_in_sync=1, scope=contextlib.nullcontext)

    monkeypatch.setattr(tf.distribute, "MirroredStrategy", strategy)
    monkeypatch.setattr(train, "run", lambda values: None)
    assert main(["train", *flags]) == 0
    assert len(visible) == max(len(mirrored), 1) == count
    assert (f"Using {count} of the 8 GPUs" in capsys.readouterr().err) == (count < 8)


def test_reading_the_batch_size_leaves_the_devices_open_to_choice():
    """TensorFlow fixes its devices when it runs its first operation."""
    program = """
import types
import tensorflow as tf
from keras_advrobust.cli import train

assert train.batch_size(types.SimpleNamespace(gin_file=["d4_ntg.gin"], gin_params=[])) == 64
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def micro_batch_size(*files, params=()):
    config.parse(files, params)
    return gin.get_bindings("train")["execution"].micro_batch_size


def test_a_cpu_gets_fixed_micro_batches():
    names = [f"{name}_ntg.gin" for name in ("d0", "d1", "d2", "d3", "d4", "d5", "retinanet_r50")]
    assert [micro_batch_size(name) for name in names] == [16, 8, 4, 4, 4, 2, 8]


def test_the_micro_batch_follows_the_smallest_gpu_and_the_settings(monkeypatch):
    gigabytes = ["fit_to_memory.float32=(8, 2)", "fit_to_memory.bfloat16=(4, 1)"]

    def size(*params, overlays=()):
        return micro_batch_size("d4_ntg.gin", *overlays, params=[*gigabytes, *params])

    visible = install_gpus(monkeypatch, 25, 76)
    assert size() == 9
    del visible[0]
    assert size() == 32
    assert size("RECOMPUTE=False") == 8
    assert size("PRECISION='float16'") == size("IMAGE_SIZE=(512, 1024)") == 65
    assert size(overlays=["variants/single_bn.gin"]) == 16
    assert size("MEMORY_FACTOR=100") == 1
    for given in 3, None:
        assert micro_batch_size("d4_ntg.gin", params=[f"MICRO_BATCH_SIZE={given}"]) == given


def test_a_run_of_the_first_release_resumes_with_the_same_command_or_its_own_config():
    released = Path(__file__).with_name("released_d4_ntg.gin")
    for file in "d4_ntg.gin", str(released):
        assert not config.differences(released.read_text(), config.parse([file], []))
    assert micro_batch_size(str(released)) == 4
    assert config.differences(released.read_text(), config.parse(["d4_tg.gin"], []))

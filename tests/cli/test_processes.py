"""Runs that are killed, and runs of two workers, each a real process."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.classification.data.synthetic import generate_phantoms
from keras_advrobust.cli import main
from tests.training.toy_task import checkpointed

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TRAIN = ("tools/train.py",)
TIMEOUT = 900  # seconds; only a hang takes that long
ONE_PLAIN_STEP = "STEPS=1", "SYNC_BATCH_NORM=True", "Optimization.optimizer='sgd'"

SMOOTH_TRAIN = """
import sys
from keras_advrobust.cli import main
from tests.smooth import smooth_networks_and_attacks

with smooth_networks_and_attacks():
    sys.exit(main(["train", *sys.argv[1:]]))
"""

# Each dies at once, as under SIGKILL, in the named method at the given step.
KILLER = """
import os, resource, signal, sys
from keras_advrobust.cli import main
from keras_advrobust.training.state import TrainingState
from keras_advrobust.run_folder import RunFolder

moment, step = sys.argv[1], int(sys.argv[2])
take_step, save = TrainingState.take_step, TrainingState.save

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

def patched_step(state, batch):
    logs = take_step(state, batch)
    if int(state.step) == step and moment == "step":
        die()
    if int(state.step) == step and moment == "validation":
        RunFolder.save_auxiliary = die
    return logs

def patched_save(state, folder):
    if int(state.step) == step and moment == "checkpoint":
        # The system ends the process in the middle of the write that passes this size.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    save(state, folder)

TrainingState.take_step, TrainingState.save = patched_step, patched_save
sys.exit(main(sys.argv[3:]))
"""


def environment(**more):
    return os.environ | {"CUDA_VISIBLE_DEVICES": "", "no_proxy": "127.0.0.1"} | more


@contextlib.contextmanager
def two_workers(command, program=TRAIN):
    """Starts the program twice, as a cluster on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}
    workers = [
        subprocess.Popen(
            [sys.executable, *program, *command[1:], "--strategy=multi_worker_mirrored"],
            cwd=ROOT,
            env=environment(
                TF_CONFIG=json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": index}}
                )
            ),
        )
        for index in range(2)
    ]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def finish(command, program=TRAIN):
    with two_workers(command, program) as workers:
        assert [worker.wait(TIMEOUT) for worker in workers] == [0, 0]


def wait_for(condition, workers):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        assert all(worker.poll() is None for worker in workers)
        time.sleep(0.01)


@pytest.fixture(scope="module")
def cap_command(tmp_path_factory):
    data = generate_phantoms(str(tmp_path_factory.mktemp("data") / "phantoms"))

    def command(folder, *params):
        stages = "Curriculum.clean_share=0", "Curriculum.fast_share=0", "ATTACK_STEPS=2"
        small = "BATCH_SIZE=8", "ClassificationTask.validation_slices=9"
        flags = [f"--gin_params={param}" for param in (*stages, *small, *params)]
        return [
            "train",
            "--gin_file=demo_cap.gin",
            f"--data={data}",
            f"--model_dir={folder}",
            *flags,
        ]

    return command


def assert_same_gradients(found, expected):
    """After one step from rest, SGD's momentum is minus the rate times the gradient."""
    found, expected = (checkpointed(folder) for folder in (found, expected))
    names = [name for name in expected if name.startswith("optimizers") and expected[name].ndim]
    found, expected = (
        np.concatenate([each[n].ravel() for n in names]) for each in (found, expected)
    )
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


def batch_norm_in_float64(inputs, scale, offset, epsilon):
    """Stands in for the fused kernel, whose rounding moves gradients by over 1e-4 on some CPUs."""
    x = tf.cast(inputs, tf.float64)
    mean, variance = tf.nn.moments(x, [0, 1, 2])
    normalized = tf.cast((x - mean) * tf.math.rsqrt(variance + epsilon), tf.float32)
    count = tf.cast(tf.size(x[..., 0]), tf.float64)
    moments = tf.cast([mean, variance * count / (count - 1)], tf.float32)
    return normalized * scale + offset, moments[0], moments[1]


def test_two_workers_get_the_gradients_of_one_device_for_det_advprop(
    train_command, tmp_path, smooth, monkeypatch
):
    monkeypatch.setattr(tf.compat.v1.nn, "fused_batch_norm", batch_norm_in_float64)
    settings = *ONE_PLAIN_STEP, "DetAdvProp.clip_norm=None", "IMAGE_SIZE=160"
    finish(train_command(tmp_path / "two", *settings, attack=True), ("-c", SMOOTH_TRAIN))
    assert main(train_command(tmp_path / "one", *settings, attack=True)) == 0
    assert_same_gradients(tmp_path / "two", tmp_path / "one")
    assert len(list(tmp_path.glob("two/train/*"))) == 1  # only the chief writes
    two, one = (
        json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("two", "one")
    )
    assert two["images"] == one["images"]


def test_two_workers_get_the_gradients_of_one_device_for_cap(cap_command, tmp_path, smooth):
    visformer = "width=8", "depths=(1, 1, 0)", "heads=2", "stem_width=2"
    settings = (
        *ONE_PLAIN_STEP,
        *("ClassificationTask.network_class=@Visformer", *(f"Visformer.{x}" for x in visformer)),
        *(
            "IMAGE_SIZE=64",
            "Curriculum.noise_warmup=0",
            "CAP.gamma=0.01",
            "CAP.inner_distance='ce'",
        ),
    )
    finish(cap_command(tmp_path / "two", *settings), ("-c", SMOOTH_TRAIN))
    assert main(cap_command(tmp_path / "one", *settings)) == 0
    assert_same_gradients(tmp_path / "two", tmp_path / "one")


def test_a_run_killed_repeatedly_matches_an_uninterrupted_one(train_command, tmp_path):
    def run(name, moment="never", step=0):
        settings = "STEPS=8", "train.evaluations=4", "MaxMaxAttack.losses=['class']"
        command = train_command(
            tmp_path / name, *settings, "MaxMaxAttack.targeted=True", attack=True
        )
        arguments = [sys.executable, "-c", KILLER, moment, str(step), *command]
        return subprocess.run(arguments, env=environment(), timeout=TIMEOUT).returncode

    assert run("killed", "validation", 2) == -signal.SIGKILL
    assert run("killed", "checkpoint", 4) == -signal.SIGXFSZ
    assert list(tmp_path.glob("killed/checkpoints/ckpt-4_temp/*"))
    assert run("killed", "step", 7) == -signal.SIGKILL
    assert run("killed") == run("whole") == 0
    np.testing.assert_equal(checkpointed(tmp_path / "killed"), checkpointed(tmp_path / "whole"))
    for name in "history.json", "metrics.json", "auxiliary.safetensors":
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert not [*tmp_path.glob("killed/.partial*"), *tmp_path.glob("killed/checkpoints/*_temp")]


def test_two_workers_resume_after_one_dies_or_is_told_to_stop(cap_command, tmp_path):
    settings = "STEPS=30", "train.evaluations=2"
    command = cap_command(tmp_path / "killed", *settings)
    with two_workers(command) as workers:
        wait_for((tmp_path / "killed/history.json").exists, workers)
        workers[1].kill()
        assert workers[0].wait(TIMEOUT) == 2
    with two_workers(command) as workers:
        # A second file of events appears once the loop has started again.
        wait_for(lambda: len(list(tmp_path.glob("killed/train/*"))) == 2, workers)
        workers[0].terminate()
        assert [worker.wait(TIMEOUT) for worker in workers] == [128 + signal.SIGTERM] * 2
    finish(command)
    finish(cap_command(tmp_path / "whole", *settings))
    np.testing.assert_equal(checkpointed(tmp_path / "killed"), checkpointed(tmp_path / "whole"))

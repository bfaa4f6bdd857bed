"""Runs small packs in the Python named by JAX_PYTHON, which `.ci/gpu-kit` makes."""

import json
import lzma
import os
import subprocess

import numpy as np
import pytest

import keras_advrobust
from benchmarks.gpu_kit import cap_pack, timing_pack
from benchmarks.gpu_kit.host import arrays
from benchmarks.gpu_kit.lowering import finish_pack
from keras_advrobust.classification.data.synthetic import generate_phantoms
from keras_advrobust.cli import main

needs_jax = pytest.mark.skipif("JAX_PYTHON" not in os.environ, reason="JAX_PYTHON is not set")


def run(pack, *flags):
    command = [os.environ["JAX_PYTHON"], pack / "run.py", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_drawn_arrays_keep_each_distribution_and_every_sparse_value(tmp_path):
    random = np.random.default_rng(0)
    given = {
        "kernel": random.normal(2, 0.1, (100, 100)).astype("f"),
        "gamma": np.ones(5, "f"),
        "targets": np.eye(4, dtype="f"),
        "step": np.int64(7),
    }
    arrays.save_distributions(given, tmp_path / "inputs.npz")
    drawn = arrays.draw(tmp_path / "inputs.npz")
    kernel = drawn.pop("kernel")
    assert (kernel.mean(), kernel.std()) == pytest.approx((2, 0.1), abs=0.005)
    assert drawn.keys() == given.keys() - {"kernel"}
    for name, values in drawn.items():
        np.testing.assert_array_equal(values, given[name], strict=True)


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_a_wrong_loss_fails_a_check(wrong):
    with pytest.raises(SystemExit, match="The check failed"):
        arrays.compare("step", {"loss": np.float32(wrong)}, {"loss": np.float32(1)})


@needs_jax
@pytest.mark.slow
def test_the_timing_pack_checks_and_times_a_step(tmp_path):
    case = timing_pack.Case("vanilla", "tiny", 2, size=128, classes=3)
    folder = tmp_path / "checks" / case.name
    timing_pack.write_case(folder, case, input_rate=10, with_expected=True)
    finish_pack(tmp_path, "timing")
    assert "The check passed" in run(tmp_path, "--check").stdout
    assert b"site-packages" not in lzma.decompress((folder / "program.mlir.xz").read_bytes())

    flags = "--rehearse", "--only=ours", "--repeats=1"
    assert "Not finished" in run(tmp_path, *flags, "--seconds=0").stderr
    finished = run(tmp_path, *flags)
    assert finished.returncode == 0, finished.stdout
    timings = json.loads((tmp_path / "results/timing.json").read_bytes())[case.name]["ours"]
    assert min(timings["compile_s"], timings["median_s"], timings["peak_mb"]) > 0
    assert f"| {1000 * timings['median_s']:.1f} |" in finished.stdout


@needs_jax
@pytest.mark.slow
def test_the_cap_pack_trains_the_model_that_train_does(tmp_path):
    data, pack = generate_phantoms(str(tmp_path / "data"), patients=24), tmp_path / "pack"
    params = ["IMAGE_SIZE=32", "BACKBONE_WEIGHTS=None", "DeiT.depth=1", "DeiT.width=24"]
    params += ["BATCH_SIZE=8", "STEPS=25", "ATTACK_STEPS=2", "train.evaluations=1"]
    params += ["Execution.jit_compile=True"]  # which draws other random numbers
    cap_pack.write_method(pack, "cap", tmp_path / "data/index.csv", params)
    finish_pack(pack, "cap")
    first = np.concatenate([x.ravel() for _, x in sorted(np.load(pack / "weights.npz").items())])
    assert "The check passed" in run(pack, "--check").stdout
    assert "Not finished" in run(pack, "--seconds=0.1").stderr
    assert run(pack).returncode == 0
    cap_pack.write_run_folder(pack / "results", "cap", tmp_path / "collected")

    flags = [f"--data={data}", f"--model_dir={tmp_path / 'trained'}", "--gin_file=cap_deit.gin"]
    assert main(["train", *flags, *(f"--gin_params={param}" for param in params)]) == 0
    collected, trained = (
        np.concatenate([x.ravel() for x in keras_advrobust.load(folder).network.get_weights()])
        for folder in (tmp_path / "collected", tmp_path / "trained")
    )
    assert np.linalg.norm(collected - trained) < 0.02 * np.linalg.norm(trained - first)

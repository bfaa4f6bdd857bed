"""Builds the pack that times training steps."""

import dataclasses
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_advrobust.classification.data.datasets import load_training_data
from keras_advrobust.classification.data.pipeline import training_batches
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.cli.workloads import TRAINING_WORKLOADS, WORKLOADS, Settings
from keras_advrobust.detection.models.efficientdet import VARIANTS
from keras_advrobust.training import Execution
from keras_advrobust.utils.timing import Step

from .host import arrays
from .lowering import Lowering, named


@dataclasses.dataclass(frozen=True)
class Case:
    workload: str
    model: str
    batch: int
    precision: str = "float32"
    recompute: bool = False
    size: int | None = None
    classes: int = 90

    @property
    def name(self) -> str:
        parts = self.workload, self.model, self.precision, "recompute" if self.recompute else ""
        return "-".join(filter(None, parts))

    def settings(self, data: Path | None = None) -> Settings:
        execution = Execution(self.precision, recompute=self.recompute, jit_compile=True)
        source = str(data) if data else None
        return Settings(self.model, source, self.batch, self.classes, self.size, execution)


def _cases(precision: str, d0_batch: int, d4_batch: int) -> list[Case]:
    methods = "vanilla", "det_advprop"
    return [
        *(Case(name, "d0", d0_batch, precision) for name in methods),
        *(Case(name, "d4", d4_batch, precision, recompute=True) for name in methods),
        Case("finetune", "d0", 8, precision, classes=3),
        *(Case("cap", model, 128, precision) for model in ("deit", "visformer")),
    ]


CASES = [
    *_cases("float32", 32, 4),
    *_cases("bfloat16", 64, 8),
    Case("det_advprop", "d4", 8, "bfloat16"),
]
# Small enough for a CPU. An untrained Visformer cannot be checked: under CAP's attack, a rounding
# error in its input moves its loss by 1%.
CHECKS = [
    Case("det_advprop", "tiny", 2, recompute=True, size=128, classes=3),
    Case("cap", "deit", 2, size=32),
]
# The host has PyTorch and timm. effdet and what it imports travel with the pack.
_PURE_PEER_PACKAGES = "effdet==0.4.1", "omegaconf==2.3.0", "antlr4-python3-runtime==4.9.3"
_HOST_WHEELS = "--python-version=3.12", "--platform=manylinux2014_x86_64", "--only-binary=:all:"


def write_case(folder: Path, case: Case, input_rate: float, with_expected: bool = False) -> None:
    workload = TRAINING_WORKLOADS[case.workload](case.settings())
    lowering, batch = Lowering(workload.state), workload.batch
    step = lowering.write(folder, lowering.step(workload.state.phases[0].model), batch)
    arrays.save_distributions(lowering.values() | named(batch), folder / "inputs.npz")
    if with_expected:
        before = arrays.draw(folder / "inputs.npz")
        lowering.assign(before)
        drawn = [tf.constant(before[name]) for name in named(batch)]
        outputs = step(tf.nest.pack_sequence_as(batch, drawn))
        np.savez(folder / "expected.npz", **arrays.observations(outputs, before, lowering.values()))
    description = dataclasses.asdict(case) | {"input_images_per_core": round(input_rate, 1)}
    (folder / "case.json").write_text(json.dumps(description))  # last: it marks the case as whole


def input_rate(photographs: Path, slices: Path, model: str, size: int | None) -> float:
    """The images that the training pipeline prepares in a second of this machine's processor."""
    step: Step
    if model not in VARIANTS:
        data = load_training_data(slices, Preprocessing(size or 224))
        batches = iter(training_batches(data.train, 16, seed=0))

        def step() -> dict[str, float]:
            return {"images": sum(len(next(batches)[0]) for _ in range(16))}
    else:
        step = WORKLOADS["input"](Case("input", model, 4, size=size).settings(photographs))
    step()
    start = time.process_time()
    return step()["images"] / (time.process_time() - start)


def add_peer_packages(pack: Path) -> None:
    target = pack / "peer_packages"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    if not (target / "pycocotools").exists():
        for packages in _PURE_PEER_PACKAGES, (*_HOST_WHEELS, "pycocotools"):
            subprocess.run([*install, f"--target={target}", *packages], check=True)

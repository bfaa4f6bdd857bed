"""Trains a CT classifier through all its stages. Run it again to resume, or for the next method."""

import argparse
import bisect
import concurrent.futures
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from . import arrays
from .arrays import Arrays
from .program import Program, device_name, turn_tf32_off

_VALUES_IN_A_FILE = 3_900_000  # of float32, for under 16 MB


class Data:
    """All slices on the device, at the network's size."""

    def __init__(self, pack: Path, image_size: list[int]) -> None:
        stored = np.load(pack / "data.npz")
        self.order, self.flips = stored["order"], stored["flips"]
        self.labels, self.splits = stored["labels"], stored["splits"]
        Image.MAX_IMAGE_PIXELS = None
        strip = np.asarray(Image.open(pack / "slices.png"))
        pixels = jnp.asarray(strip.reshape(len(self.labels), -1, strip.shape[1]), jnp.float32) / 255
        self._slices = jnp.minimum(
            jax.image.resize(pixels, (len(pixels), *image_size), "linear"), 1
        )
        self._targets = np.eye(self.labels.max() + 1, dtype=np.float32)[self.labels]

    def training_batch(self, step: int) -> Arrays:
        rows = self.order[step]
        images = _gather(self._slices, rows, self.flips[step])
        return {
            "batch_0": images,
            "batch_1": jnp.asarray(rows),
            "batch_2": jnp.asarray(self._targets[rows]),
        }

    def scoring_batch(self, rows: np.ndarray) -> Arrays:
        images = _gather(self._slices, rows, np.zeros((len(rows), 2), bool))
        noise = jax.random.uniform(jax.random.key(rows[0]), images.shape, jnp.float32)
        labels, fraction = jnp.asarray(self.labels[rows]), jnp.float32(1)
        return {"batch_0": images, "batch_1": labels, "batch_2": noise, "batch_3": fraction}


@jax.jit
def _gather(slices: jax.Array, rows: jax.Array, flips: jax.Array) -> jax.Array:
    images = slices[rows]
    for axis in 0, 1:
        images = jnp.where(flips[:, axis, None, None], jnp.flip(images, axis + 1), images)
    return jnp.repeat(images[..., None], 3, -1)


class Run:
    def __init__(self, pack: Path, method: str) -> None:
        self.method, self._pack, self._folder = method, pack, pack / method
        self.plan = json.loads((self._folder / "run.json").read_bytes())
        self._names = [*(f"stage_{n}" for n in range(len(self.plan["stages"]))), "score"]
        with concurrent.futures.ThreadPoolExecutor() as threads:
            *self.stages, self.scorer = threads.map(self._program, self._names)
        self.data = Data(pack, self.plan["image_size"])

    def first_state(self) -> Arrays:
        weights = dict(sorted(np.load(self._pack / "weights.npz").items()))
        average = np.concatenate([x.ravel() for x in weights.values()])
        return weights | dict(np.load(self._folder / "state.npz")) | {"average": average}

    def check(self) -> None:
        batch, start = self.data.training_batch(0), self.first_state()
        images = {"images": arrays.sample(batch, ["batch_0"])}
        arrays.compare(f"{self.method}, input", images, np.load(self._pack / "first_batch.npz"))
        labels = jnp.asarray(self.data.labels[self.data.order[0]])
        fraction = jnp.asarray(arrays.CHECKED_FRACTION)
        scored = batch | {"batch_1": labels, "batch_2": batch["batch_0"], "batch_3": fraction}
        for name, program in zip(self._names, [*self.stages, self.scorer], strict=True):
            state = jax.tree.map(jnp.array, start) | (scored if name == "score" else batch)
            seen = arrays.observations(program(state), start, state)
            expected = np.load(self._folder / name / "expected.npz")
            arrays.compare(f"{self.method}, {name}", seen, expected)

    def score(self, state: Arrays, split: str) -> dict[str, Any]:
        """As `evaluate` counts: under attack, an image must also be right when clean."""
        rows, size = np.flatnonzero(self.data.splits == split), self.data.order.shape[1]
        outputs = []
        for part in np.resize(rows, (math.ceil(len(rows) / size), size)):
            state |= self.data.scoring_batch(part)
            outputs.append(self.scorer(state))
        labels = self.data.labels[rows]
        clean, attacked = (
            np.concatenate([each[name] for each in outputs])[: len(rows)].argmax(1) == labels
            for name in ("clean_logits", "attacked_logits")
        )

        def metrics(is_right: np.ndarray) -> dict[str, float]:
            recalls = [is_right[labels == label].mean() for label in np.unique(labels)]
            return {"accuracy": is_right.mean(), "balanced_accuracy": float(np.mean(recalls))}

        clean_metrics, pgd = metrics(clean), metrics(clean & attacked)
        mean = (clean_metrics["balanced_accuracy"] + pgd["balanced_accuracy"]) / 2
        scores = {"images": len(rows), "clean": clean_metrics, "attacks": {"pgd": pgd}}
        return scores | {"mean_balanced_accuracy": mean}

    def train(self, output: Path, deadline: float) -> bool:
        """Returns whether the run is finished. If not, its state is saved."""
        checkpoint = self._pack / "work" / f"{self.method}.npz"
        stored = dict(np.load(checkpoint)) if checkpoint.exists() else self.first_state()
        progress = json.loads(str(stored.pop("progress", '{"step": 0, "history": []}')))
        state, history = jax.device_put(stored), progress["history"]
        for stop in self.plan["validation_steps"][len(history) :]:
            number = bisect.bisect_left(self.plan["stage_ends"], stop)
            first, start = progress["step"], time.monotonic()
            while progress["step"] < stop and time.monotonic() < deadline:
                state |= self.data.training_batch(progress["step"])
                if not math.isfinite(self.stages[number](state)["loss"]):
                    sys.exit(f"{self.method} diverged at step {progress['step']}.")
                progress["step"] += 1
            if progress["step"] < stop:
                break
            milliseconds = 1000 * (time.monotonic() - start) / (stop - first)
            entry = {"step": stop, "stage": self.plan["stages"][number], "step_ms": milliseconds}
            history.append(entry | self.score(state, "val"))
            print(self.method, _summary(history[-1]), flush=True)
            if _best(history) is history[-1]:
                state["best"] = state["average"].copy()
        draft = checkpoint.with_suffix(".partial.npz")
        np.savez(draft, progress=json.dumps(progress), **jax.device_get(state))
        draft.replace(checkpoint)
        result = {"device": device_name(), "config": self.plan["config"], **progress}
        is_finished = progress["step"] == self.plan["stage_ends"][-1]
        if is_finished:
            best = np.asarray(state["best"])
            for number, first in enumerate(range(0, len(best), _VALUES_IN_A_FILE)):
                part = best[first : first + _VALUES_IN_A_FILE]
                np.save(output / f"{self.method}_weights_{number}.npy", part)
            test = self.score(state | {"average": state["best"]}, "test")
            result |= {"best": _best(history), "test": test}
            print(self.method, "on the test split,", _summary(_best(history) | test), flush=True)
        (output / f"{self.method}.json").write_text(json.dumps(result, indent=1))
        return is_finished

    def _program(self, name: str) -> Program:
        compiled = self._pack / "work" / f"{self.method}_{name}.{jax.default_backend()}"
        if compiled.exists():
            return Program(self._folder / name, compiled)
        program = Program(self._folder / name)
        program.save(compiled)
        return program


def _best(history: list[dict[str, Any]]) -> dict[str, Any]:
    """The latest stage's best validation. A tie goes to the later one."""
    latest = [entry for entry in reversed(history) if entry["stage"] == history[-1]["stage"]]
    return max(latest, key=lambda entry: entry["mean_balanced_accuracy"])


def _summary(entry: dict[str, Any]) -> str:
    clean, pgd = (100 * x["balanced_accuracy"] for x in (entry["clean"], entry["attacks"]["pgd"]))
    where = f"step {entry['step']} ({entry['stage']}, {entry['step_ms']:.1f} ms)"
    return f"{where}: clean {clean:.1f}, PGD-10 {pgd:.1f}"


def main(pack: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare steps with TensorFlow's")
    parser.add_argument("--output", type=Path, default=pack / "results")
    parser.add_argument("--method", action="append", help="default: cap, and then trades")
    parser.add_argument("--seconds", type=float, default=510, help="stop training after this long")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    if options.check:
        turn_tf32_off()
    for folder in pack / "work", options.output:
        folder.mkdir(parents=True, exist_ok=True)
    for method in options.method or sorted(path.parent.name for path in pack.glob("*/run.json")):
        if options.check:
            Run(pack, method).check()
        elif time.monotonic() > deadline or not Run(pack, method).train(options.output, deadline):
            sys.exit(f"Not finished: {method}. The same command goes on with it.")
    if options.check:
        print(f"The check passed on {device_name()}.")

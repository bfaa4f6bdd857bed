"""A program's inputs and expected outputs, in forms small enough for a pack."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, Any]
"""NumPy or JAX arrays, by name."""

CHECKED_FRACTION = np.float32(0.01)
"""The fraction of epsilon in a check. At 1, rounding decides PGD's path on an undefended model."""

_SAMPLE_SIZE = 256  # of each array


def save_distributions(arrays: Arrays, path: Path) -> None:
    """Keeps only the mean, deviation and range of a dense float array. Others are kept whole."""
    dense = {
        name: [x.shape, *(float(statistic(x)) for statistic in (np.mean, np.std, np.min, np.max))]
        for name, x in arrays.items()
        if x.dtype == np.float32 and np.count_nonzero(x) > x.size / 2
    }
    whole = {name: x for name, x in arrays.items() if name not in dense}
    np.savez_compressed(path, distributions=json.dumps(dense), **whole)


def draw(path: Path) -> Arrays:
    """Arrays like those given to `save_distributions`, and the same on every machine."""
    arrays = dict(np.load(path))
    random = np.random.RandomState(0)  # unlike a Generator's, its numbers are fixed across releases
    for name, (shape, mean, deviation, low, high) in json.loads(
        str(arrays.pop("distributions"))
    ).items():
        arrays[name] = np.clip(random.normal(mean, deviation, shape), low, high).astype(np.float32)
    return arrays


def sample(arrays: Arrays, names: list[str]) -> np.ndarray:
    """Evenly spaced values from each named array, as one vector."""
    flat = [np.ravel(np.asarray(arrays[name])) for name in names]
    return np.concatenate([x[:: max(1, x.size // _SAMPLE_SIZE)] for x in flat])


def observations(outputs: Arrays, before: Arrays, after: Arrays) -> Arrays:
    """What a check compares: a call's losses or logits, and how far it moved the weights."""
    seen = {name: np.asarray(x) for name, x in outputs.items() if name.endswith(("loss", "logits"))}
    for kind in "weight", "statistic":
        if names := sorted(name for name in before if kind in name):
            seen[f"{kind}_updates"] = sample(after, names) - sample(before, names)
    return seen


def compare(title: str, seen: Arrays, expected: Mapping[str, np.ndarray]) -> None:
    """Exits with status 1 unless each array is near TensorFlow's, by its relative L2 error."""
    for name, wanted in expected.items():
        error = np.linalg.norm(seen[name] - wanted) / (np.linalg.norm(wanted) + 1e-12)
        # An attack's step and Adam's first update take a gradient's sign, which rounding can flip.
        tolerance = 5e-2 if name == "weight_updates" else 5e-3
        print(f"{title}: {name} differs from TensorFlow's by {error:.1e}", flush=True)
        if not error <= tolerance:
            sys.exit(f"The check failed: {tolerance} is allowed.")

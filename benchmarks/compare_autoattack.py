"""Compares AutoAttack with pyautoattack on the same adversarially trained weights.

    python benchmarks/compare_autoattack.py --peer_python=PEERS/bin/python [--class_folders=DIR]

PEERS is an environment with torch and pyautoattack. Prints the accuracies on each data set, and
fails if we leave over 1 point more accuracy than the peer.
"""

import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from absl import app, flags
from autoattack_case import SIZE, DataSet, digits, write_case
from compare_with_peer import contenders, timings_of

PEER_PYTHON = flags.DEFINE_string("peer_python", None, "Python with pyautoattack.", required=True)
ONLY = flags.DEFINE_list("only", None, "The data sets to run, by name. The default is all.")
CLASS_FOLDERS = flags.DEFINE_string(
    "class_folders", None, "A further data set: a folder per class."
)

ALLOWED_EXCESS = 0.01


def data_sets() -> Iterator[DataSet]:
    yield (whole := digits())
    alike = np.isin(whole.labels, (3, 5, 8))
    labels = np.searchsorted((3, 5, 8), whole.labels[alike])
    yield DataSet("digits_358", whole.images[alike], labels, 40)
    if CLASS_FOLDERS.value:
        pairs = keras.utils.image_dataset_from_directory(
            CLASS_FOLDERS.value, batch_size=None, image_size=SIZE, shuffle=False, verbose=False
        )
        pixels, labels = map(np.array, zip(*pairs.as_numpy_iterator(), strict=True))
        yield DataSet(Path(CLASS_FOLDERS.value).name, pixels / 255, labels, 8)


def compare(data: DataSet) -> dict[str, Any]:
    commands = contenders(PEER_PYTHON.value)
    with tempfile.TemporaryDirectory() as folder:
        clean = write_case(data, Path(folder))
        arguments = "autoattack", f"--data={folder}", "--batch=250", "--repeats=0"
        robust = {
            side: timings_of([*commands[side], *arguments])["robust_accuracy"]
            for side in ("ours", "peer")
        }
    return {"data": data.name, "epsilon": data.epsilon, "clean": clean, **robust}


def main(_: Sequence[str]) -> None:
    weaker = []
    for data in data_sets():
        if ONLY.value and data.name not in ONLY.value:
            continue
        row = compare(data)
        print(json.dumps(row), flush=True)
        if row["ours"] - row["peer"] > ALLOWED_EXCESS:
            weaker.append(data.name)
    if weaker:
        sys.exit(f"Weaker than pyautoattack on: {', '.join(weaker)}")


if __name__ == "__main__":
    app.run(main)

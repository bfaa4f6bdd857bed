"""Compares AutoAttack with pyautoattack on the same adversarially trained weights.

    python benchmarks/compare_autoattack.py --peer_python=PEERS/bin/python [--class_folders=DIR]

PEERS is an environment with torch and pyautoattack. Prints one JSON line for each data set, and
fails if we leave over 1 point more accuracy than the peer.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import sklearn.datasets
import tensorflow as tf
from absl import app, flags

from keras_advrobust.attacks import AutoAttack, losses
from keras_advrobust.attacks.ascent import ascend
from keras_advrobust.attacks.signed_gradient import LEVEL

PEER_PYTHON = flags.DEFINE_string("peer_python", None, "Python with pyautoattack.", required=True)
ONLY = flags.DEFINE_list("only", None, "The data sets to run, by name. The default is all.")
CLASS_FOLDERS = flags.DEFINE_string(
    "class_folders", None, "A further data set: a folder per class."
)

ALLOWED_EXCESS = 0.01
SIZE = (16, 16)
MOST_TEST_IMAGES = 500
BATCH_SIZE = 250
TRAINING_STEPS = 1500


class DataSet(NamedTuple):
    name: str
    images: np.ndarray
    labels: np.ndarray
    epsilon: float


def data_sets() -> Iterator[DataSet]:
    digits = sklearn.datasets.load_digits()
    images = tf.image.resize(np.repeat(digits.images[..., None], 3, -1) / 16, SIZE).numpy()
    yield DataSet("digits", images, digits.target, 32)
    alike = np.isin(digits.target, (3, 5, 8))
    labels = np.searchsorted((3, 5, 8), digits.target[alike])
    yield DataSet("digits_358", images[alike], labels, 40)
    if CLASS_FOLDERS.value:
        pairs = keras.utils.image_dataset_from_directory(
            CLASS_FOLDERS.value, batch_size=None, image_size=SIZE, shuffle=False, verbose=False
        )
        pixels, labels = map(np.array, zip(*pairs.as_numpy_iterator(), strict=True))
        yield DataSet(Path(CLASS_FOLDERS.value).name, pixels / 255, labels, 8)


def adversarially_trained(images: np.ndarray, labels: np.ndarray, epsilon: float) -> keras.Model:
    """The network that autoattack_peer.py mirrors."""
    network = keras.Sequential(
        [
            keras.Input(images.shape[1:]),
            keras.layers.Rescaling(2, -1),
            keras.layers.Conv2D(16, 4, strides=2, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(int(labels.max()) + 1),
        ]
    )
    optimizer = keras.optimizers.Adam(1e-3)

    @tf.function
    def train(images: tf.Tensor, labels: tf.Tensor, radius: tf.Tensor) -> None:
        def objective(candidates: tf.Tensor) -> tf.Tensor:
            return losses.log_odds_of_error(network(candidates), labels)

        attacked = ascend(objective, images, images, radius=radius, step_size=radius / 2, steps=3)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.softplus(objective(attacked)))
        optimizer.apply(tape.gradient(loss, network.trainable_weights), network.trainable_weights)

    for step in range(TRAINING_STEPS):
        rows = np.random.choice(len(images), 64)
        radius = epsilon * LEVEL * min(1, 2 * step / TRAINING_STEPS)
        train(images[rows], labels[rows].astype(np.int32), tf.constant(radius, tf.float32))
    return network


def run_peer(
    network: keras.Model, images: np.ndarray, labels: np.ndarray, epsilon: float
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        case = Path(folder, "case.npz")
        np.savez(case, *network.get_weights(), images=images, labels=labels)
        script = Path(__file__).with_name("autoattack_peer.py")
        command = [PEER_PYTHON.value, script, case, epsilon * LEVEL, BATCH_SIZE]
        return json.loads(subprocess.check_output([str(part) for part in command]))


def compare(data: DataSet) -> dict[str, Any]:
    keras.utils.set_random_seed(0)
    order = np.random.permutation(len(data.images))
    test, train = np.split(order, [min(MOST_TEST_IMAGES, len(order) // 2)])
    network = adversarially_trained(data.images[train], data.labels[train], data.epsilon)
    images, labels = data.images[test], data.labels[test]
    started = time.perf_counter()
    result = AutoAttack(network, batch_size=BATCH_SIZE)(images, labels, epsilon=data.epsilon)
    seconds = time.perf_counter() - started
    return {
        "data": data.name,
        "images": len(images),
        "epsilon": data.epsilon,
        "ours": {"accuracy": result.accuracy, "seconds": seconds, **result.notes["accuracy_after"]},
        "peer": run_peer(network, images, labels, data.epsilon),
    }


def main(_: Sequence[str]) -> None:
    weaker = []
    for data in data_sets():
        if ONLY.value and data.name not in ONLY.value:
            continue
        row = compare(data)
        print(json.dumps(row), flush=True)
        if row["ours"]["accuracy"] - row["peer"]["accuracy"] > ALLOWED_EXCESS:
            weaker.append(data.name)
    if weaker:
        sys.exit(f"Weaker than pyautoattack on: {', '.join(weaker)}")


if __name__ == "__main__":
    app.run(main)

"""Trains a small network adversarially, and saves it with its test images as a case to attack.

    python benchmarks/autoattack_case.py FOLDER

FOLDER, on scikit-learn's digits, is then the --data of the `autoattack` workload and of its peer.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import sklearn.datasets
import tensorflow as tf

from keras_advrobust.attacks import losses
from keras_advrobust.attacks.signed_gradient import EPSILON_UNIT, run_pgd

SIZE = (16, 16)
MOST_TEST_IMAGES = 500
TRAINING_STEPS = 1500


class DataSet(NamedTuple):
    name: str
    images: np.ndarray
    labels: np.ndarray
    epsilon: float


def digits() -> DataSet:
    raw = sklearn.datasets.load_digits()
    images = tf.image.resize(np.repeat(raw.images[..., None], 3, -1) / 16, SIZE).numpy()
    return DataSet("digits", images, raw.target, 32)


def write_case(data: DataSet, folder: Path) -> float:
    """Returns the clean accuracy."""
    keras.utils.set_random_seed(0)
    order = np.random.permutation(len(data.images))
    test, train = np.split(order, [min(MOST_TEST_IMAGES, len(order) // 2)])
    network = adversarially_trained(data.images[train], data.labels[train], data.epsilon)
    folder.mkdir(parents=True, exist_ok=True)
    network.save(folder / "model.keras")
    np.savez(folder / "weights.npz", *network.get_weights())
    images, labels = data.images[test], data.labels[test]
    np.savez(folder / "case.npz", images=images, labels=labels, epsilon=data.epsilon)
    return float(np.mean(np.argmax(network(images), 1) == labels))


def adversarially_trained(images: np.ndarray, labels: np.ndarray, epsilon: float) -> keras.Model:
    """The network that torch_peer/autoattack.py mirrors."""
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

        attacked = run_pgd(objective, images, images, radius=radius, step_size=radius / 2, steps=3)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.softplus(objective(attacked)))
        optimizer.apply(tape.gradient(loss, network.trainable_weights), network.trainable_weights)

    for step in range(TRAINING_STEPS):
        rows = np.random.choice(len(images), 64)
        radius = epsilon * EPSILON_UNIT * min(1, 2 * step / TRAINING_STEPS)
        train(images[rows], labels[rows].astype(np.int32), tf.constant(radius, tf.float32))
    return network


if __name__ == "__main__":
    write_case(digits(), Path(sys.argv[1]))

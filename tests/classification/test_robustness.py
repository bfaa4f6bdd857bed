"""What CAP is for: the network that it trains resists an attack better."""

import functools

import keras
import numpy as np

from keras_advrobust.attacks import PGD
from keras_advrobust.classification import CAP, CleanTraining, DeiT

EPSILON = 8


def slices(count, seed):
    """Class 1 has a bright corner, which is robust, and a faint overall tint, which is not."""
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=count)
    is_positive = labels[:, None, None, None]
    images = random.normal(0.4, 0.01, (count, 8, 8, 3)) + is_positive * EPSILON / 2 / 255
    images[:, :2, :2] += 0.4 * is_positive
    return images.astype("float32"), labels


def accuracies(make_method):
    """The test accuracy, clean and under PGD-10."""
    keras.utils.set_random_seed(0)
    network = DeiT(2, 8, width=8, depth=1, heads=2, patch_size=4)
    method = make_method(network)
    method.compile(keras.optimizers.Adam(3e-3))
    method.fit(*slices(256, seed=1), batch_size=16, epochs=10, verbose=0)
    return PGD(network)(*slices(100, seed=2), epsilon=EPSILON).notes["accuracy_after"]


def test_cap_resists_an_attack_better_than_clean_training():
    baseline = accuracies(CleanTraining)
    cap = accuracies(functools.partial(CAP, epsilon=EPSILON, attack_steps=5))
    assert min(cap["clean"], baseline["clean"]) > 0.9
    assert cap["pgd"] > baseline["pgd"] + 0.3

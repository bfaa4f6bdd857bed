"""A linear classifier, and its losses, attacks and gradients in NumPy without autodiff."""

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.classification import (
    AWP,
    CAP,
    FAT,
    HAT,
    MMA,
    SCORE,
    TRADES,
    AdversarialTraining,
    AVmixup,
    CleanTraining,
    FastAdversarialTraining,
)
from keras_advrobust.layers import rng

SHAPE, CLASSES, SIZE = (2, 2, 3), 3, 8
EPS, STEP, STEPS = 8 / 255, 2 / 255, 6

_random = np.random.default_rng(23)
KERNEL, HELPER_KERNEL = _random.normal(0, 3, (2, 12, CLASSES))
X = np.float32(_random.uniform(0.1, 0.9, (SIZE, 12))).astype(float)
X[0, :2] = 0, 1  # so that leaving [0, 1] would show
BIAS, HELPER_BIAS = (-0.5 * kernel.sum(0) for kernel in (KERNEL, HELPER_KERNEL))
LABELS = (X @ KERNEL + BIAS).argmax(1)
LABELS[1] = (LABELS[1] + 1) % CLASSES  # one is wrong from the start
Y = np.eye(CLASSES)[LABELS]
INDICES = np.array([9, 2, 7, 0, 4, 3, 8, 5])


def network(kernel=KERNEL, bias=BIAS, activation=None):
    dense = keras.layers.Dense(CLASSES, activation)
    model = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), dense])
    model.set_weights([kernel, bias])
    return model


def batch():
    images = tf.constant(X.reshape(-1, *SHAPE), tf.float32)
    return images, {"labels": tf.constant(LABELS), "indices": tf.constant(INDICES)}


def build(name, model=None, **settings):
    """The method of that name, with its defaults."""
    model, method = model or network(), METHODS[name]
    if "attack_steps" in method.run_arguments:
        settings.setdefault("attack_steps", STEPS)
    if method is HAT and "helper" not in settings:
        settings["helper"] = network(HELPER_KERNEL, HELPER_BIAS)
    if method is MMA:
        settings["training_size"] = 10
    if method is CAP:
        settings.setdefault("kernels", model.trainable_weights[:1])
    return method(model, **settings)


METHODS = {
    method.title: method
    for method in (
        *(CleanTraining, FastAdversarialTraining, AdversarialTraining, TRADES, AVmixup),
        *(HAT, FAT, AWP, MMA, SCORE, CAP),
    )
}


def random_values(sampler, width=12, fold=0, step=0):
    seeds = rng.fold_in(rng.sample_seeds(0, step, tf.range(SIZE)), fold)
    return np.float64([sampler([width], seed) for seed in seeds])


def uniform_start(eps=EPS, step=0):
    return project(X + eps * (2 * random_values(tf.random.stateless_uniform, step=step) - 1), eps)


def normal_start():
    return X + 0.001 * random_values(tf.random.stateless_normal)


def project(x, eps=EPS):
    return np.clip(np.clip(x, X - eps, X + eps), 0, 1)


def p(x, kernel=KERNEL, bias=BIAS):
    exponentials = np.exp(x @ kernel + bias)
    return exponentials / exponentials.sum(1, keepdims=True)


def ce(a, b):
    return -(a * np.log(b)).sum(1)


def kl(a, b):
    return (a * np.log(a / b)).sum(1)


def se(a, b):
    return ((a - b) ** 2).sum(1)


def numeric_gradient(function, at):
    """Central differences. `function` gives one number, or one for each row of `at`."""
    result = np.zeros_like(at)
    by_row = np.ndim(function(at)) == 1
    for index in np.ndindex(at.shape[by_row:]):
        offset = np.zeros_like(at)
        offset[..., *index] = 1e-6
        result[..., *index] = (function(at + offset) - function(at - offset)) / 2e-6
    return result


def pgd(loss, x, steps=STEPS, step=STEP, eps=EPS):
    """Maximises `loss` of the probabilities."""
    for _ in range(steps):
        x = project(x + step * np.sign(numeric_gradient(lambda x: loss(p(x)), x)), eps)
    return x

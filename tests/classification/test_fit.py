"""What a method does for those who call `fit` themselves."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.classification import TRADES, CleanTraining, FastAdversarialTraining
from keras_advrobust.errors import UserError

IMAGES, LABELS = np.random.default_rng(0).random((2, 2, 2, 3), np.float32), np.arange(2)


@pytest.fixture
def network():
    return keras.Sequential([keras.Input((2, 2, 3)), keras.layers.Flatten(), keras.layers.Dense(2)])


@pytest.mark.parametrize("method", [TRADES, FastAdversarialTraining])
def test_an_epsilon_on_the_wrong_scale_gets_a_warning(method, network):
    with pytest.warns(UserWarning, match="Did you mean epsilon=8"):
        method(network, epsilon=8 / 255)


def test_unscaled_images_get_a_message_under_xla(network):
    method = CleanTraining(network)
    method.compile("sgd", jit_compile=True)
    method.fit(IMAGES, LABELS, verbose=0)
    with pytest.raises(UserError, match="Scale the images"):
        method.fit(255 * IMAGES, LABELS, verbose=0)


def test_the_graph_optimizer_is_off_for_the_step_alone(network):
    def is_off():
        return tf.config.optimizer.get_experimental_options()["disable_meta_optimizer"]

    seen = []

    class Watched(CleanTraining):
        def train_step(self, data):
            seen.append(is_off())
            return super().train_step(data)

    method = Watched(network)
    method.compile("sgd")
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    try:
        method.fit(IMAGES, LABELS, verbose=0)
        assert (set(seen), is_off()) == ({True}, False)
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})

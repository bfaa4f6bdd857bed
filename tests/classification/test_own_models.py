"""CAP on models that users write."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_advrobust.classification import CAP
from keras_advrobust.errors import UserError
from tests.classification import linear
from tests.classification.small_training import GradientRecorder, flat, relative_error
from tests.classification.test_methods import TOLERANCE, expected
from tests.step.steps import gradients_of, take_step

pytestmark = pytest.mark.filterwarnings("ignore:`build..` was called")  # for the unused layer


class Attention(layers.Layer):
    def __init__(self, dropout):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 2, dropout=dropout)

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, tokens):
        return tokens + self.attention(tokens, tokens)


class Subclassed(keras.Model):
    """It has no `output_shape`, ends in a softmax, and returns a dict."""

    def __init__(self, dropout=0.5):
        super().__init__()
        self.body = keras.Sequential([layers.Reshape((4, 3)), Attention(dropout), layers.Flatten()])
        self.unused = layers.MultiHeadAttention(1, 2)
        self.head = layers.Dense(3, "softmax")

    def call(self, images):
        return {"scores": self.head(self.body(images))}


def subclassed(dropout=0.5):
    keras.utils.set_random_seed(0)
    network = Subclassed(dropout)
    network(linear.batch()[0])
    return network


def functional():
    inner = keras.Sequential([keras.Input((4, 3)), Attention(0.0), Attention(0.1)])
    images = keras.Input(linear.SHAPE)
    tokens = layers.BatchNormalization()(inner(inner(layers.Reshape((4, 3))(images))))
    return keras.Model(images, layers.Dense(3)(layers.Flatten()(tokens)))


def noise_of(cap):
    cap.compile()
    before = cap.network.get_weights()
    with cap.perturbed_weights(cap.unpack(linear.batch())):
        return [
            (w.path, old, w.numpy() - old)
            for w, old in zip(cap.network.weights, before, strict=True)
        ]


@pytest.mark.parametrize(("build", "count"), [(functional, 2), (subclassed, 1)])
def test_noise_goes_on_attention_kernels_with_one_norm_for_query_key_and_value(build, count):
    moved = [each for each in noise_of(CAP(build(), gamma=0.01)) if each[2].any()]
    names = ["query/kernel", "key/kernel", "value/kernel", "attention_output/kernel"]
    assert ["/".join(path.split("/")[-2:]) for path, *_ in moved] == names * count
    for group in moved[:3], moved[3:4]:
        _, values, noises = zip(*group, strict=True)
        assert np.linalg.norm(flat(noises)) == pytest.approx(
            0.01 * np.linalg.norm(flat(values)), 1e-4
        )
    assert np.linalg.norm(moved[0][2]) != pytest.approx(0.01 * np.linalg.norm(moved[0][1]), 0.05)


def test_listed_kernels_replace_those_found():
    network = subclassed()
    moved = [
        path
        for path, _, noise in noise_of(CAP(network, kernels=[network.head.kernel]))
        if noise.any()
    ]
    assert moved == [network.head.kernel.path]


def test_a_final_softmax_changes_nothing():
    method = linear.build("CAP", linear.network(activation="softmax"))
    method.compile(GradientRecorder(0.0))
    method.train_step(linear.batch())
    assert relative_error(method.optimizer.gradients[:1], [expected("CAP")[1]]) < TOLERANCE


def test_the_model_s_regularizers_count_once_however_the_batch_is_split(two_replicas):
    def make():
        network = linear.network()
        network.layers[-1].kernel.regularizer = keras.regularizers.L2(0.01)
        return linear.build("AT", network), linear.batch()

    method, _ = take_step(make, two_replicas, micro_batch_size=2)
    penalized = expected("AT")[1] + 0.02 * linear.KERNEL
    assert relative_error(gradients_of(method)[:1], [penalized]) < TOLERANCE


def test_fit_trains_a_model_with_dropout_which_then_loads_plain(tmp_path):
    images, _ = linear.batch()
    cap = CAP(subclassed(), attack_steps=2, noise_warmup_steps=2)
    cap.compile(keras.optimizers.Adam(0.05))
    history = cap.fit(images, linear.Y, batch_size=5, epochs=20, verbose=0).history
    assert history["loss"][-1] < 0.8 * history["loss"][0]
    cap.network.save_weights(tmp_path / "plain.weights.h5")
    copy = subclassed()
    copy.load_weights(tmp_path / "plain.weights.h5")
    np.testing.assert_array_equal(copy(images)["scores"], cap.network(images)["scores"])


@pytest.mark.slow
def test_a_model_with_dropout_takes_a_step_on_two_replicas(two_replicas):
    def make():
        return CAP(functional(), attack_steps=2), linear.batch()

    cap, _ = take_step(make, two_replicas, 0.1, jit_compile=True, micro_batch_size=2)
    assert np.abs(flat(gradients_of(cap))).max() > 0
    for weight in cap.network.weights:
        np.testing.assert_array_equal(*weight.value.values)


def test_what_cannot_work_gets_a_hint():
    with pytest.raises(UserError, match="Call it once"):
        CAP(Subclassed())
    with pytest.raises(UserError, match=r"kernels=\[\.\.\.\]`, or set `use_noise=False"):
        CAP(linear.network())
    with pytest.raises(UserError, match="no activation or a softmax"):
        CAP(linear.network(activation="sigmoid"), use_noise=False)
    network = subclassed()
    for kernels in [tf.zeros(2)], [network.head.kernel] * 2:
        with pytest.raises(UserError, match="among the trainable_weights"):
            CAP(network, kernels=kernels)
    network.body.trainable = False
    with pytest.raises(UserError, match="no trainable MultiHeadAttention"):
        CAP(network)

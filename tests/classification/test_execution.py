"""Every method under every option of `compile`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.layers import SplitBatchNormalization, recomputed
from keras_advrobust.layers.precision import precision
from tests.classification import linear
from tests.classification.small_training import GradientRecorder, flat, relative_error
from tests.classification.test_methods import TOLERANCE, expected
from tests.step.steps import gradients_of, take_step

each_method = pytest.mark.parametrize("name", linear.METHODS)


class Normalized(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = linear.network()
        self.norm = SplitBatchNormalization()
        self(tf.zeros([1, *linear.SHAPE]))

    def call(self, images, training=None):
        return self.norm(recomputed(self.dense, images), training=training)


def maker(name, network=linear.network, **settings):
    if "noise_warmup_steps" in linear.METHODS[name].run_arguments:
        settings["noise_warmup_steps"] = settings.pop("warm_up", 0)
    settings.pop("warm_up", None)
    return lambda: (linear.build(name, network(), **settings), linear.batch())


def own_state(method):
    return [method.margins] if hasattr(method, "margins") else []


@each_method
def test_micro_batches_on_two_replicas_take_the_step_of_the_definition(name, two_replicas):
    method, logs = take_step(maker(name), two_replicas, micro_batch_size=2)
    loss, gradient = expected(name)
    assert logs["loss"] == pytest.approx(loss, rel=TOLERANCE)
    assert relative_error(gradients_of(method)[:1], [gradient]) < TOLERANCE
    for variable in *method.network.weights, *own_state(method):
        np.testing.assert_array_equal(*variable.value.values)
    for margins in own_state(method):
        assert np.count_nonzero(margins.numpy()) == 7


@pytest.mark.slow
@each_method
def test_synchronized_batch_norm_with_recomputation_takes_one_device_s_step(name, two_replicas):
    make = maker(name, Normalized)
    found, _ = take_step(make, two_replicas, synchronized_batch_norm=True, recompute=True)
    alone, batch = make()
    alone.compile(GradientRecorder(0.0))
    alone.train_step(batch)
    assert relative_error(gradients_of(found), gradients_of(alone)) < TOLERANCE
    np.testing.assert_allclose(flat(found.weights), flat(alone.weights), atol=1e-5)


@pytest.mark.slow
@each_method
def test_xla_takes_the_same_step_whole_and_on_replicas(name, two_replicas):
    make = maker(name, warm_up=1)
    whole, _ = take_step(make, jit_compile=True)
    split, _ = take_step(make, two_replicas, jit_compile=True, micro_batch_size=2)
    assert relative_error(gradients_of(split), gradients_of(whole)) < TOLERANCE
    np.testing.assert_allclose(flat(split.weights), flat(whole.weights), atol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@each_method
def test_mixed_precision_gives_nearly_the_gradient_of_float32(name, dtype):
    """The attack is on the cross-entropy, since rounding decides a KL attack's first direction."""
    settings = {"inner_distance": "ce"} if issubclass(linear.METHODS[name], linear.TRADES) else {}
    gradients = []
    for each in "float32", dtype:
        method = linear.build(name, **settings)
        optimizer = GradientRecorder(0.0)
        if each == "float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=256.0)
        with precision(method.network, each):
            method.compile(optimizer)
            logs = method.train_step(linear.batch())
        gradients.append(gradients_of(method))
    assert relative_error(gradients[1], gradients[0]) < 0.1
    assert logs.get("lost_attack_gradients", 0) < 0.05


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("distance", ["kl", "se"])
def test_an_attack_moves_when_mixed_precision_rounds_its_start_away(distance, dtype):
    method = linear.build("TRADES", linear.network(linear.KERNEL / 50), inner_distance=distance)
    with precision(method.network, dtype):
        method.compile()
        attacked = method.attack(method.unpack(linear.batch())).numpy().reshape(linear.X.shape)
    assert np.abs(attacked - linear.X).max(1) == pytest.approx([linear.EPS] * 8, rel=1e-3)


@pytest.mark.parametrize("name", ["AWP", "MMA"])
def test_fit_takes_a_last_batch_that_the_replicas_share_unevenly(name, two_replicas):
    with two_replicas.scope():
        method = linear.build(name, attack_steps=1)
        method.compile("sgd")
    data = tf.data.Dataset.from_tensor_slices(linear.batch()).take(7).batch(4)
    assert np.isfinite(method.fit(data, verbose=0, shuffle=False).history["loss"]).all()
    np.testing.assert_array_equal(*method.network.weights[0].value.values)

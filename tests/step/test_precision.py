import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.classification import CAP, FastAdversarialTraining
from keras_advrobust.classification.models.deit import DeiT
from keras_advrobust.detection import DetAdvProp, EfficientDet, MaxMaxAttack
from keras_advrobust.layers import split_norms
from keras_advrobust.layers.precision import precision, set_precision
from tests.classification.small_training import (
    GradientRecorder,
    batch_for,
    flat,
    samples_of,
    small_deit,
    small_visformer,
)
from tests.detection.small_training import SIZE, make_batch
from tests.step.steps import cap, det_advprop, gradients_of, take_step


def in_precision(make, name):
    def build():
        model, batch = make()
        set_precision(model.network, name)
        return model, batch

    return build


def efficientdet():
    keras.utils.set_random_seed(0)
    network = EfficientDet(3, "tiny")
    model = DetAdvProp(network, MaxMaxAttack(0, losses=["class"]), clip_norm=None)
    return model, make_batch(network.anchors(SIZE))


def cosine(found, expected):
    found, expected = flat(found), flat(expected)
    return found @ expected / np.linalg.norm(found) / np.linalg.norm(expected)


def step_until_no_overflow(model, batch):
    """Repeats a step at a rate of 0 until the loss scale has come down, and returns the logs."""
    step = tf.function(model.train_step, autograph=False)
    for _ in range(16):
        model.reset_metrics()
        logs = step(batch)
        if model.optimizer.iterations.numpy():
            return logs
    raise AssertionError("every step overflowed")


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "make",
    [det_advprop, functools.partial(cap, small_deit), functools.partial(cap, small_visformer)],
)
def test_gradients_are_those_of_float32_in_direction_and_size(make, name):
    expected = gradients_of(take_step(make)[0])
    model, batch = in_precision(make, name)()
    model.compile(GradientRecorder(0.0))
    logs = step_until_no_overflow(model, batch)
    assert cosine(gradients_of(model), expected) > 0.97
    sizes = [np.linalg.norm(flat(each)) for each in (gradients_of(model), expected)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.1)
    assert ("lost_attack_gradients" in logs) == (name == "float16")
    assert logs.get("lost_attack_gradients", 0) < 0.01


@pytest.mark.parametrize(("name", "tolerance"), [("bfloat16", 0.2), ("float16", 0.04)])
def test_efficientdet_uses_mixed_precision_but_for_its_stem_and_outputs(name, tolerance):
    model, batch = efficientdet()
    # Under the initial moving statistics the outputs hardly depend on the images, so fit them.
    for norm in split_norms(model.network):
        norm.momentum = 0.0
    model.network(batch[0], training=True)
    with precision(model.network, name):
        model.compile("sgd")
        graph = tf.function(model.train_step, autograph=False).get_concrete_function(batch).graph
        outputs = tf.function(model.network, autograph=False)(batch[0])
    kinds = {(op.type, op.outputs[0].dtype.name) for op in graph.get_operations() if op.outputs}
    assert {("Conv2D", "float32"), ("MatMul", name), ("DepthwiseConv2dNative", name)} <= kinds
    assert not {("Conv2D", name), ("MatMul", "float32")} & kinds
    assert all(value.dtype == tf.float32 for value in outputs.values())
    exact, on_black = model.network(batch[0]), model.network(0 * batch[0])
    for key in exact:  # a network that ignored its input would have a relative error near 1
        error, signal = (np.linalg.norm(other[key] - exact[key]) for other in (outputs, on_black))
        assert error < tolerance * signal


def test_a_confident_float16_network_is_attacked_as_a_float32_one():
    def attacked(name):
        network = small_deit()
        network.head.bias.assign([25.0, 0.0, 0.0])  # the loss's gradient is then about 1e-11
        images, _ = batch_for(network)
        with precision(network, name):
            method = FastAdversarialTraining(network)
            method.compile()
            return method.attack(samples_of(method, images, tf.zeros(4, tf.int32))).numpy()

    assert np.mean(attacked("float16") == attacked("float32")) > 0.98


def test_gradients_that_underflow_are_counted():
    model, batch = in_precision(det_advprop, "float16")()
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=1e-6))
    assert model.train_step(batch)["lost_attack_gradients"] > 0.5


def test_cap_s_noise_keeps_its_effect_when_the_kernels_are_rounded_to_bfloat16():
    """Few entries cross a rounding step, but those that do move further, and the right way."""
    network = DeiT(3, 16, depth=2, patch_size=8)
    method, (images, labels) = CAP(network), batch_for(network)
    method.compile()
    samples = samples_of(method, images, labels)
    before = [kernel.numpy() for kernel in method.noisy_kernels]
    with method.perturbed_weights(samples):
        noisy = [kernel.numpy() for kernel in method.noisy_kernels]

    def rise(dtype):
        losses = []
        for values in before, noisy:
            for kernel, value in zip(method.noisy_kernels, values, strict=True):
                kernel.assign(tf.cast(tf.cast(value, dtype), tf.float32))
            losses.append(np.mean(method.surrogate_losses(samples)))
        return losses[1] - losses[0]

    assert rise(tf.float32) > 0
    assert rise(tf.bfloat16) == pytest.approx(rise(tf.float32), rel=0.1)

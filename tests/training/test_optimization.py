import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.training import Optimization, WeightAverage


def rates(optimizer, steps):
    def at(step):
        optimizer.iterations.assign(step)
        return float(optimizer.learning_rate)

    return [at(step) for step in steps]


def test_warm_up_then_cosine_at_a_rate_that_follows_the_batch():
    optimizer = Optimization().build(batch_size=128, steps=1100, steps_per_epoch=100)
    expected = [0.016, 0.088, 0.16, 0.08, 0, 0]
    assert rates(optimizer, [0, 50, 100, 600, 1100, 2000]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("steps", "peak_step"), [(1, 0), (8, 2)])
def test_a_short_run_still_reaches_the_peak(steps, peak_step):
    optimizer = Optimization("adam", 0.01, 4).build(16, steps, steps_per_epoch=1000)
    assert rates(optimizer, [peak_step]) == pytest.approx([0.02])


@pytest.mark.parametrize(("name", "early_factor"), [("sgd", None), ("adam", None), ("muon", 0.5)])
def test_backbone_weights_move_at_their_own_rate(name, early_factor):
    early, backbone, head = weights = [keras.Variable([0.0]) for _ in range(3)]
    optimization = Optimization(name, backbone_rate_factor=0.1, early_rate_factor=early_factor)
    optimizer = optimization.build(64, 10, 1, [early, backbone], early_variables=[early])
    optimizer.build(weights)
    tf.function(lambda: optimizer.apply([tf.ones(1)] * 3, weights))()
    assert head.numpy() < 0
    assert backbone.numpy() == pytest.approx(0.1 * head.numpy())
    assert early.numpy() == pytest.approx((early_factor or 0.1) * head.numpy())


@pytest.mark.parametrize("shape", [(1, 1, 8, 20), (3, 3, 4, 6)])
def test_muon_steps_along_the_singular_vectors_of_the_momentum(shape):
    kernel, pretrained = weights = [keras.Variable(np.zeros(shape, "float32")) for _ in range(2)]
    optimizer = Optimization("muon", 1.0, step_decay=(1, 1)).build(64, 5, 1, [pretrained])
    first, second = np.random.default_rng(0).normal(size=(2, *shape)).astype("float32")
    optimizer.apply([tf.constant(first)] * 2, weights)
    np.testing.assert_allclose(pretrained.numpy(), -np.sign(first), atol=1e-2)  # Adam's first step
    kernel.assign(np.zeros(shape))
    optimizer.apply([tf.constant(second)] * 2, weights)
    nesterov = (1.9 * second + 0.81 * first).reshape(-1, shape[-1])
    left, _, right = np.linalg.svd(nesterov, full_matrices=False)
    step = -kernel.numpy().reshape(nesterov.shape) / (0.35 * np.sqrt(max(nesterov.shape)))
    values = left.T @ step @ right.T
    np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-4)
    np.testing.assert_allclose(np.diag(values), 0.93, atol=0.28)  # the iteration's stated range


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_fused_updates_match_keras(name):
    ours = Optimization(name, 0.1, decoupled_weight_decay=0.01).build(64, 5, 0)
    rate = keras.optimizers.schedules.CosineDecay(0.1, 5)
    theirs = keras.optimizers.SGD(rate, 0.9, weight_decay=0.01)
    if name == "adam":
        theirs = keras.optimizers.AdamW(rate, 0.01)
    weights = [keras.Variable([1.0, -2.0]) for _ in range(2)]
    for gradient in tf.random.normal([4, 2]):
        for optimizer, weight in zip((ours, theirs), weights, strict=True):
            optimizer.apply([gradient], [weight])
    np.testing.assert_allclose(weights[0].numpy(), weights[1].numpy(), rtol=1e-5)


def test_the_ema_ramps_its_decay_and_swaps_exactly():
    weights = [keras.Variable(np.zeros((2, 3), "float32")), keras.Variable(0.0, trainable=False)]
    average, expected = WeightAverage(weights, decay=0.5), 0.0
    for step, value in enumerate(np.random.rand(20).astype("float32")):
        for weight in weights:
            weight.assign(np.full(weight.shape, value))
        average.update()
        decay = min(0.5, (1 + step) / (10 + step))
        expected = decay * expected + (1 - decay) * value
    with average.swapped_in():
        for weight in weights:
            np.testing.assert_allclose(weight.numpy(), expected, rtol=1e-5)
    assert all((weight.numpy() == value).all() for weight in weights)

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.detection import DetAdvProp, MaxMaxAttack
from keras_advrobust.detection.methods import max_max_attack
from keras_advrobust.layers import rng
from keras_advrobust.layers.recomputation import recomputed, recomputing
from keras_advrobust.layers.split_batch_norm import moving_statistics
from tests.classification.small_training import flat, relative_error, small_deit
from tests.detection.small_training import SIZE, make_batch
from tests.step.steps import cap, detector_with_drop_connect, gradients_of, take_step


@pytest.mark.slow
def test_gradients_and_statistics_are_those_without_it_with_drop_connect_on(monkeypatch):
    attack_gradients = []

    def make():
        model = DetAdvProp(detector_with_drop_connect(), MaxMaxAttack(losses=["class"]))
        for weight in model.auxiliary_weights:  # so that a lost `norm_mode` would show
            weight.assign(weight * 1.1 + 0.05)
        batch = make_batch(model.network.anchors(SIZE))
        attack_gradients.append(tf.Variable(tf.zeros_like(batch[0])))
        return model, batch

    def fixed_step(images, gradient, *_):
        # Rounding decides the sign of a gradient near 0, and so would change the attacked image.
        attack_gradients[-1].assign(gradient)
        return images[::-1]

    monkeypatch.setattr(max_max_attack, "signed_step", fixed_step)
    plain, recomputing = (take_step(make, recompute=on)[0] for on in (False, True))
    assert relative_error(attack_gradients[1:], attack_gradients[:1]) < 1e-5
    assert relative_error(gradients_of(recomputing), gradients_of(plain)) < 1e-5
    np.testing.assert_allclose(*(flat(moving_statistics(m)) for m in (plain, recomputing)), 1e-6)


def test_drop_connect_follows_the_sample_and_its_probability():
    backbone, x = detector_with_drop_connect().backbone, tf.zeros([2000, 1, 1, 1])

    def last_factors(first, step=0):
        with rng.seeded_layers(rng.sample_seeds(0, step, tf.range(first, 2000))):
            return backbone._drop_connect_scales(x[first:], True)[-1][0].numpy().ravel()

    factors, count = last_factors(0), len(backbone.blocks)
    keep_probability = 1 - 0.8 * (count - 1) / count
    np.testing.assert_allclose(np.unique(factors), [0, 1 / keep_probability], rtol=1e-5)
    assert abs(np.mean(factors > 0) - keep_probability) < 0.03
    np.testing.assert_array_equal(last_factors(1990), factors[1990:])
    assert not np.array_equal(last_factors(1900, step=1), factors[1900:])


@pytest.mark.slow
def test_it_works_with_synchronized_batch_norm(two_replicas, smooth):
    found, _ = take_step(cap, two_replicas, recompute=True, synchronized_batch_norm=True)
    assert relative_error(gradients_of(found), gradients_of(take_step(cap)[0])) < 1e-4


def test_xla_keeps_the_second_run_apart_and_gets_the_same_gradients(smooth):
    make = functools.partial(cap, small_deit)
    model, _ = take_step(make, recompute=True, jit_compile=True)
    plain, _ = take_step(make, jit_compile=True)
    assert relative_error(gradients_of(model), gradients_of(plain)) < 1e-4
    step = tf.function(model.train_step, jit_compile=True, autograph=False)
    assert "opt-barrier" in step.experimental_get_compiler_ir(make()[1])("hlo")


@pytest.mark.parametrize("use_xla", [True, False])
def test_only_in_xla_an_input_gradient_waits_for_the_weights_gradients(use_xla):
    """XLA would keep the activations for them. A plain graph would compute them in an attack."""
    block = keras.layers.Dense(3, use_bias=False)
    block.build((2, 5))

    @tf.function(jit_compile=use_xla, autograph=False)
    def input_gradient(x):
        with recomputing(), tf.GradientTape() as tape:
            tape.watch(x)
            y = recomputed(block, x)
        return tape.gradient(y, x)

    graph = input_gradient.get_concrete_function(tf.ones([2, 5])).graph
    needed, waiting = set(), [graph.outputs[0].op]
    while waiting:
        needed.add(op := waiting.pop())
        waiting += {*(x.op for x in op.inputs), *op.control_inputs} - needed
    assert any(op.type == "MatMul" and op.outputs[0].shape == (5, 3) for op in needed) == use_xla

import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.attacks.signed_gradient import run_pgd

IMAGES = tf.constant([0.5, 0.5, 0.99, 0.01], shape=(1, 2, 2, 1))
SLOPES = tf.constant([3.0, -0.1, 1.0, -1.0], shape=(1, 2, 2, 1))


def total(values):
    return tf.reduce_sum(values, axis=[1, 2, 3])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_one_trace_serves_any_number_of_steps(jit_compile):
    traces = []

    def objective(candidates):
        traces.append(candidates)
        return total(SLOPES * candidates)

    @tf.function(jit_compile=jit_compile)
    def attack(steps):
        return run_pgd(objective, IMAGES, IMAGES, radius=0.05, step_size=0.02, steps=steps)

    expected = {0: [0.5, 0.5, 0.99, 0.01], 2: [0.54, 0.46, 1, 0], 9: [0.55, 0.45, 1, 0]}
    for steps, values in expected.items():
        np.testing.assert_allclose(attack(tf.constant(steps)).numpy().ravel(), values, atol=1e-6)
    assert len(traces) == 1


def test_no_gradient_flows_out_of_the_result():
    weight = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        start = IMAGES * weight
        result = run_pgd(
            lambda x: total(weight * x), start, start, radius=1, step_size=0.1, steps=1
        )
    assert tape.gradient(result, weight) is None


@pytest.mark.parametrize("momentum", [0.0, 1.0])
@pytest.mark.parametrize(
    "break_gradient", [tf.stop_gradient, lambda x: 0 * x, lambda x: tf.sqrt(-x)]
)
def test_a_missing_zero_or_nan_gradient_leaves_the_image_alone(break_gradient, momentum):
    result = run_pgd(
        lambda candidates: total(break_gradient(candidates)),
        IMAGES,
        IMAGES,
        radius=0.1,
        step_size=0.1,
        steps=2,
        momentum=momentum,
    )
    np.testing.assert_array_equal(result, IMAGES)

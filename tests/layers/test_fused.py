import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.layers import fused


def swish_and_mean(x, _):
    activated, mean = fused.swish_and_mean(x)
    return activated * mean


def depthwise(stride, padding):
    return (
        lambda x, k: fused.depthwise_conv(x, k, stride, padding),
        lambda x, k: tf.nn.depthwise_conv2d(x, k, [1, stride, stride, 1], padding),
    )


@pytest.mark.parametrize(
    ("operation", "plain", "size"),
    [
        (lambda x, _: fused.swish(x), lambda x, _: tf.nn.silu(x), 1),
        (
            swish_and_mean,
            lambda x, _: tf.nn.silu(x) * tf.reduce_mean(tf.nn.silu(x), [1, 2], True),
            1,
        ),
        *(
            (*depthwise(*options), size)
            for options in [(1, "SAME"), (2, "SAME"), (2, "VALID")]
            for size in (3, 5)
        ),
        (fused.pointwise_conv, lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"), 1),
    ],
)
def test_values_and_gradients_equal_tensorflows(operation, plain, size):
    inputs = [3 * tf.random.normal([2, 7, 8, 6]), tf.random.normal([size, size, 6, 1])]

    def results(function):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = function(*inputs)
        upstream = tf.random.stateless_normal(value.shape, [1, 2])
        return value, *tape.gradient(value, inputs, upstream, unconnected_gradients="zero")

    with fused.fast_gradients():
        actual = results(operation)
    for result, expected in zip(actual, results(plain), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4)

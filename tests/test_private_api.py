"""The private APIs work on the installed TensorFlow and Keras. CI also runs the lowest Keras."""

import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import keras_advrobust
from keras_advrobust.training import Optimization
from keras_advrobust.utils import private_api


@pytest.mark.parametrize("use_xla", [False, True])
def test_xla_is_detected(use_xla):
    detect = tf.function(lambda: tf.constant(private_api.is_in_xla()), jit_compile=use_xla)
    assert detect().numpy() == use_xla


def test_the_optimization_barrier_passes_its_inputs_on():
    barrier = tf.function(lambda a, b: private_api.optimization_barrier(a, b), jit_compile=True)
    assert [x.numpy() for x in barrier(tf.constant(1.0), tf.constant(2.0))] == [1, 2]


def test_all_layers_finds_nested_ones():
    dense = keras.layers.Dense(1)
    inner = keras.Sequential([dense])
    model = keras.Sequential([inner])
    assert set(private_api.all_layers(model)) == {model, inner, dense}


@pytest.mark.parametrize("name", ["sgd", "adam", "muon"])
def test_two_replicas_take_the_optimizer_step_of_one_device(name, two_replicas):
    """Summing the gradients again would change the step, even Adam's at this epsilon."""

    def step(strategy):
        with strategy.scope():
            weights = [keras.Variable(tf.zeros([2, 2])) for _ in range(2)]
            optimization = Optimization(name, backbone_rate_factor=0.1, adam_epsilon=1.0)
            optimizer = optimization.build(64, 10, 0, backbone_variables=weights[:1])
            optimizer.build(weights)
        tf.function(lambda: strategy.run(optimizer.apply, ([tf.ones([2, 2])] * 2, weights)))()
        return [weight.numpy()[0, 0] for weight in weights]

    expected = step(tf.distribute.get_strategy())
    assert expected[1] < expected[0] < 0
    assert step(two_replicas) == pytest.approx(expected)


def test_no_other_module_imports_private_apis():
    pattern = r"__internal__|tensorflow\.(python|compiler)|keras\.src|gin\.config\._"
    paths = Path(keras_advrobust.__file__).parent.rglob("*.py")
    users = [path.name for path in paths if re.search(pattern, path.read_text(encoding="utf-8"))]
    assert users == ["private_api.py"]

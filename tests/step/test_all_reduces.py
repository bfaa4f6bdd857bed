"""Synchronised BatchNorm's all-reduces. XLA compiles them for a CPU, but runs them only on GPUs."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust import step
from keras_advrobust.classification import CleanTraining
from keras_advrobust.layers import recomputed
from keras_advrobust.layers.split_batch_norm import moving_statistics
from tests.classification.small_training import flat, relative_error
from tests.smooth import Altered
from tests.step.steps import cap, det_advprop, gradients_of, take_step

SYNCHRONIZED = {"synchronized_batch_norm": True, "jit_compile": True}


@pytest.fixture
def as_gpus(monkeypatch):
    monkeypatch.setattr(step, "_is_one_host_of_gpus", lambda strategy: True)
    step._xla_all_reduce_works.cache_clear()
    yield
    step._xla_all_reduce_works.cache_clear()


@pytest.fixture
def uncompiled(as_gpus, monkeypatch):
    """Runs the traces that are meant for XLA on TensorFlow's own kernels."""

    def function(python_function, jit_compile=False, **options):
        return tf.function(python_function, **options)

    monkeypatch.setattr(step, "tf", Altered(tf, function=function))


def count_all_reduces(graph):
    return sum(operation.type == "CollectiveReduceV2" for operation in graph.get_operations())


def recomputed_call(detector, images, training=None):
    outputs = recomputed(detector.layers_, images, training=training)
    return {"class_logits": outputs[..., :3], "box_codes": outputs[..., 3:]}


def traced_step(strategy, make=det_advprop, **execution):
    with strategy.scope():
        model, batch = make()
        model.compile("sgd", **execution)
    step = tf.function(lambda: strategy.run(model.train_step, (batch,)), autograph=False)
    return model, step.get_concrete_function().graph


def test_a_layer_makes_one_all_reduce_in_each_pass(two_replicas):
    """Det-AdvProp has 5 forward passes and 4 backward ones, and this detector has one BatchNorm."""
    frozen = functools.partial(det_advprop, frozen_statistics=True)
    _, without = traced_step(two_replicas, frozen, synchronized_batch_norm=True)
    _, graph = traced_step(two_replicas, synchronized_batch_norm=True)
    assert count_all_reduces(graph) - count_all_reduces(without) == 2 * 9


@pytest.mark.parametrize("jit_compile", [False, True])
def test_recomputation_adds_no_all_reduce(jit_compile, two_replicas, uncompiled, smooth):
    def make():
        model, batch = det_advprop()
        model.network.call = functools.partial(recomputed_call, model.network)
        return model, batch

    def count(recompute):
        model, graph = traced_step(two_replicas, make, recompute=recompute, **execution)
        traces = model._replica_xla._traces.values() if jit_compile else []
        return count_all_reduces(graph) + sum(count_all_reduces(trace.graph) for trace in traces)

    execution = {"synchronized_batch_norm": True, "jit_compile": jit_compile}
    assert count(recompute=True) == count(recompute=False)
    found, _ = take_step(make, two_replicas, recompute=True, **execution)
    expected, _ = take_step(det_advprop)
    assert relative_error(gradients_of(found), gradients_of(expected)) < 1e-4


def test_one_trace_serves_every_replica_and_micro_batch(two_replicas, uncompiled):
    model, _ = traced_step(two_replicas, micro_batch_size=2, **SYNCHRONIZED)
    (trace,) = model._replica_xla._traces.values()
    assert count_all_reduces(trace.graph) == 9
    assert not trace.captured_inputs
    assert not any(operation.device for operation in trace.graph.get_operations())


@pytest.mark.parametrize(
    ("make", "execution"),
    [
        (det_advprop, {"micro_batch_size": 1}),
        pytest.param(cap, {"recompute": True}, marks=pytest.mark.slow),
    ],
)
def test_the_shared_trace_takes_the_same_step(make, execution, two_replicas, uncompiled, smooth):
    found, logs = take_step(make, two_replicas, **execution, **SYNCHRONIZED)
    plain, plain_logs = take_step(make, two_replicas, **execution, synchronized_batch_norm=True)
    assert (found.uses_xla, plain.uses_xla) == (True, False)
    assert relative_error(gradients_of(found), gradients_of(plain)) < 1e-4
    assert logs == pytest.approx(plain_logs, rel=1e-4, abs=1e-6)
    np.testing.assert_allclose(*(flat(moving_statistics(m)) for m in (found, plain)), atol=1e-5)


def test_xla_compiles_the_step_with_its_all_reduces(two_replicas, as_gpus, monkeypatch):
    """TensorFlow raises this error once every replica has compiled and has joined the group."""
    with monkeypatch.context() as patch:
        patch.setattr(step, "_xla_all_reduce_works", lambda strategy: True)
        with pytest.raises(tf.errors.UnimplementedError, match=r"Collectives .* CPU devices"):
            take_step(det_advprop, two_replicas, **SYNCHRONIZED)


def test_devices_that_fail_the_trial_train_without_xla(two_replicas, as_gpus):
    model, logs = take_step(det_advprop, two_replicas, **SYNCHRONIZED)
    assert not model.uses_xla
    assert logs["loss"] > 0


def test_keras_s_synchronised_layer_stays_out_of_xla(two_replicas, uncompiled):
    with two_replicas.scope():
        layers = [keras.layers.BatchNormalization(), keras.layers.Flatten(), keras.layers.Dense(2)]
        model = CleanTraining(keras.Sequential([keras.Input((2, 2, 3)), *layers]))
        model.compile("sgd", **SYNCHRONIZED)
    assert not model.uses_xla

import functools

import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust import distributed
from keras_advrobust.layers.split_batch_norm import moving_statistics
from tests.classification.small_training import flat, relative_error, small_deit
from tests.step.steps import cap, det_advprop, gradients_of, take_step

pytestmark = pytest.mark.usefixtures("smooth")  # for all, since they share the steps of `alone`

TOLERANCE = 1e-4
WITH_BATCH_NORM = {"det_advprop": det_advprop, "cap": cap}
WITHOUT_BATCH_STATISTICS = {
    "det_advprop": functools.partial(det_advprop, frozen_statistics=True),
    "cap": functools.partial(cap, small_deit),
}


@functools.cache
def alone(make):
    return take_step(make)


def assert_same_step(found, expected):
    (model, logs), (other, other_logs) = found, expected
    assert relative_error(gradients_of(model), gradients_of(other)) < TOLERANCE
    assert logs == pytest.approx(other_logs, rel=TOLERANCE, abs=1e-6)


@pytest.mark.parametrize("name", WITH_BATCH_NORM)
def test_synchronized_replicas_take_the_step_of_one_device(name, two_replicas):
    make = WITH_BATCH_NORM[name]
    found = take_step(make, two_replicas, synchronized_batch_norm=True, jit_compile=True)
    assert_same_step(found, alone(make))
    statistics = (flat(moving_statistics(model)) for model, _ in (found, alone(make)))
    np.testing.assert_allclose(*statistics, atol=1e-5)


@pytest.mark.parametrize("name", WITHOUT_BATCH_STATISTICS)
def test_leaving_out_the_division_by_the_replica_count_shows(name, two_replicas, monkeypatch):
    make = WITHOUT_BATCH_STATISTICS[name]
    expected = alone(make)
    monkeypatch.setattr(distributed, "replica_count", lambda: 1)
    model, _ = take_step(make, two_replicas)
    assert relative_error(gradients_of(model), gradients_of(expected[0])) == pytest.approx(1, 1e-3)


@pytest.mark.parametrize("name", WITHOUT_BATCH_STATISTICS)
def test_micro_batches_on_replicas_add_up_to_the_whole_batch(name, two_replicas):
    make = WITHOUT_BATCH_STATISTICS[name]
    assert_same_step(take_step(make, two_replicas, micro_batch_size=1, recompute=True), alone(make))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_unequal_micro_batches_add_up_to_the_whole_batch(jit_compile):
    def five_images():
        model, batch = det_advprop(frozen_statistics=True, targeted=False)
        return model, tf.nest.map_structure(lambda x: tf.gather(x, [0, 1, 2, 3, 1]), batch)

    found = take_step(five_images, micro_batch_size=2, jit_compile=jit_compile)
    assert_same_step(found, take_step(five_images))


def test_synchronized_micro_batches_work_with_several_attack_steps(two_replicas):
    """Part k then holds sample k of each replica."""

    def reordered():
        model, batch = det_advprop(steps=2)
        seeds_of = model.sample_seeds
        model.sample_seeds = lambda images: tf.gather(seeds_of(images), [0, 2, 1, 3])
        return model, tf.nest.map_structure(lambda x: tf.gather(x, [0, 2, 1, 3]), batch)

    make = functools.partial(det_advprop, steps=2)
    found = take_step(make, two_replicas, micro_batch_size=1, synchronized_batch_norm=True)
    assert_same_step(found, take_step(reordered, micro_batch_size=2))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_replicas_with_their_own_statistics_end_equal(two_replicas, jit_compile):
    found = take_step(det_advprop, two_replicas, jit_compile=jit_compile)
    assert_same_step(found, take_step(det_advprop, micro_batch_size=2, jit_compile=jit_compile))
    for variable in moving_statistics(found[0]):
        np.testing.assert_array_equal(*variable.value.values)
    # The mean of two halves' means is the whole batch's.
    main_mean, whole_mean = (moving_statistics(m)[0] for m in (found[0], alone(det_advprop)[0]))
    np.testing.assert_allclose(main_mean.numpy(), whole_mean.numpy(), atol=1e-6)


def test_cap_on_compiled_replicas_takes_the_same_step_and_restores_its_kernels(two_replicas):
    make = WITHOUT_BATCH_STATISTICS["cap"]
    found = take_step(make, two_replicas, jit_compile=True, micro_batch_size=1)
    assert_same_step(found, take_step(make, jit_compile=True))
    for kernel, original in zip(found[0].noisy_kernels, make()[0].noisy_kernels, strict=True):
        np.testing.assert_array_equal(kernel.value.values, [original.numpy()] * 2)


def test_gradients_are_clipped_after_they_are_summed(two_replicas):
    def clipped():
        model, batch = WITHOUT_BATCH_STATISTICS["det_advprop"]()
        model.clip_norm = 0.01
        return model, batch

    model, _ = take_step(clipped, two_replicas)
    assert np.linalg.norm(flat(gradients_of(model))) == pytest.approx(0.01, rel=1e-4)
    assert relative_error(gradients_of(model), gradients_of(take_step(clipped)[0])) < TOLERANCE


def test_the_whole_step_compiles_under_xla_on_one_device():
    make = functools.partial(det_advprop, targeted=False)  # XLA would sample other labels
    found = take_step(make, jit_compile=True, micro_batch_size=2)
    assert found[0].jit_compile
    assert_same_step(found, take_step(make, micro_batch_size=2))


@pytest.mark.slow
def test_fit_runs_on_compiled_replicas(two_replicas):
    with two_replicas.scope():
        model, batch = det_advprop()
        model.compile("adam", jit_compile=True)
    data = tf.data.Dataset.from_tensors(batch)
    history = model.fit(data, validation_data=data, epochs=5, shuffle=False, verbose=0).history
    assert history["loss"][-1] < history["loss"][0]

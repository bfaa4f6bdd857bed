import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.layers import SplitBatchNormalization, add_branch, norm_mode


def random(*shape):
    return np.random.normal(1, 2, shape).astype("float32")


def built(**options):
    norm = SplitBatchNormalization(**options)
    norm.build((None, None, None, 3))
    norm.set_weights([random(3), random(3), random(3), abs(random(3))])
    return norm


def values(branch):
    return np.stack([weight.numpy() for weight in branch.weights])


@pytest.mark.parametrize("shape", [(4, 5, 6, 3), (8, 3), (1, 1, 1, 3)])
@pytest.mark.parametrize("training", [True, False])
def test_main_branch_equals_keras_batch_norm(shape, training):
    norm, x = built(), random(*shape)
    expected = keras.layers.BatchNormalization()
    expected.build(shape)
    expected.set_weights(norm.get_weights())
    np.testing.assert_allclose(
        norm(x, training=training), expected(x, training=training), atol=1e-4
    )
    np.testing.assert_allclose(norm.get_weights(), expected.get_weights(), atol=1e-5)


def test_branches_start_as_copies_and_are_routed_by_name_not_order():
    norm = built(momentum=0.0)
    before = values(norm.branches["main"])
    first, second = norm.add_branch("first"), norm.add_branch("second")
    np.testing.assert_array_equal(values(first), before)
    x = random(4, 2, 2, 3)
    with tf.GradientTape() as tape, norm_mode("second"):
        loss = tf.reduce_sum(norm(x, training=True) ** 2)
    gradients = tape.gradient(loss, [norm.gamma, first.gamma, second.gamma])
    assert [gradient is not None for gradient in gradients] == [False, False, True]
    np.testing.assert_allclose(second.moving_mean, x.mean((0, 1, 2)), atol=1e-5)
    np.testing.assert_array_equal(values(first), before)
    np.testing.assert_array_equal(values(norm.branches["main"]), before)


def test_batch_statistics_without_an_update():
    norm, x = built(), random(4, 2, 2, 3)
    gamma, beta, *_ = before = norm.get_weights()
    with norm_mode(batch_statistics=True, update_statistics=False):
        result = norm(x, training=False)
    expected = (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-3) * gamma + beta
    np.testing.assert_allclose(result, expected, atol=1e-4)
    np.testing.assert_array_equal(norm.get_weights(), before)


def test_frozen_statistics_leave_gamma_and_beta_trainable():
    norm, x = built(frozen_statistics=True), random(4, 2, 2, 3)
    before = norm.get_weights()
    with norm_mode(batch_statistics=True):
        frozen = norm(x, training=True)
    np.testing.assert_array_equal(frozen, norm(x, training=False))
    np.testing.assert_array_equal(norm.get_weights(), before)
    assert len(norm.trainable_weights) == 2


def test_trainable_reaches_every_branch():
    norm = built()
    branch = norm.add_branch("other")
    norm.trainable = False
    assert not any(weight.trainable for weight in branch.weights)
    norm.trainable = True
    assert [weight.trainable for weight in branch.weights] == [True, True, False, False]


def test_ramped_momentum_lets_statistics_catch_up_in_a_few_steps():
    norm, x = built(), random(4, 2, 2, 3)
    for step in range(5):
        with norm_mode(step=tf.constant(step)):
            norm(x, training=True)
    np.testing.assert_allclose(norm.moving_mean, x.mean((0, 1, 2)), atol=0.01)


def test_the_mode_reaches_a_nested_keras_model_and_branches_are_not_saved(tmp_path):
    inner = keras.Sequential([keras.layers.Conv2D(3, 1), SplitBatchNormalization()])
    inputs = keras.Input((2, 2, 3))
    model = keras.Model(inputs, inner(inputs))
    count, x = model.count_params(), random(2, 2, 2, 3)
    _, beta, _, _ = add_branch(model, "other")
    beta.assign([5.0] * 3)

    @tf.function
    def difference():
        with norm_mode("other"):
            other = model(x)
        return other - model(x)

    np.testing.assert_allclose(difference(), 5, atol=1e-5)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.count_params() == model.count_params() == count
    np.testing.assert_array_equal(loaded(x), model(x))


def test_synchronised_replicas_normalise_as_one_batch(two_replicas):
    strategy, x = two_replicas, random(4, 2, 2, 3)
    with strategy.scope():
        norm = built(synchronized=True)
        branch = norm.add_branch("other")
    single = built()
    single.set_weights(norm.get_weights())

    def forward(half):
        with norm_mode("other"):
            return norm(half, training=True)

    halves = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(np.split(x, 2)[context.replica_id_in_sync_group])
    )
    result = strategy.gather(tf.function(lambda: strategy.run(forward, (halves,)))(), 0)
    np.testing.assert_allclose(result, single(x, training=True), atol=1e-4)
    np.testing.assert_allclose(values(branch), single.get_weights(), atol=1e-5)


def test_a_synchronised_layer_on_one_replica_runs_the_same_operations():
    def operations(**options):
        norm = built(**options)
        traced = tf.function(lambda x: norm(x, training=True), autograph=False)
        graph = traced.get_concrete_function(random(4, 2, 2, 3)).graph
        return [operation.type for operation in graph.get_operations()]

    assert operations(synchronized=True) == operations()


def test_unknown_branch_and_missing_layers_are_named():
    with norm_mode("typo"), pytest.raises(UserError, match="no BatchNorm branch 'typo'"):
        built()(random(1, 2, 2, 3))
    with pytest.raises(UserError, match="no BatchNormalization layer"):
        add_branch(keras.Sequential([keras.layers.Dense(1)]), "other")

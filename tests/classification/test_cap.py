import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.classification import CAP
from keras_advrobust.errors import UserError
from keras_advrobust.layers import rng
from tests.classification.slow_cap import copy_of, slow_step, surrogate_loss
from tests.classification.small_training import (
    attention_kernels,
    batch_for,
    compiled_step,
    flat,
    relative_error,
    samples_of,
    small_deit,
    small_visformer,
)

TOLERANCE = 1e-4
SETTINGS = {"gamma": 0.01, "attack_steps": 5}
TRADES = {"use_filter": False, "use_noise": False, "outer_distance": "kl"}


class WatchedCAP(CAP):
    """Counts the network's forward passes as they run, and keeps the last attacked images."""

    def __init__(self, network, batch_size=4, **settings):
        super().__init__(network, **settings)
        self.passes = self.add_weight((), "zeros", trainable=False)
        shape = (batch_size, *network.input_shape[1:])
        self.attacked = self.add_weight(shape, "zeros", trainable=False)

    def call(self, images, training=False):
        self.passes.assign_add(1)
        return super().call(images, training)

    def attack(self, *args):
        attacked = super().attack(*args)
        self.attacked.assign(attacked)
        return attacked

    def repeat_slowly(self, network, batch, **settings):
        """The slow step with the seeds of the last step taken."""
        shards = self.distribute_strategy.experimental_local_results(self.attacked.value)
        step = int(self.optimizer.iterations.numpy()) - 1
        seeds = rng.sample_seeds(0, step, tf.range(4))
        return slow_step(network, batch, seeds, tf.concat(shards, 0), **settings)


@pytest.fixture(scope="module", params=[small_deit, small_visformer])
def stepped(request):
    """A CAP after one compiled step at learning rate 0, its network before, and the batch."""
    network = request.param()
    before, batch = copy_of(network), batch_for(network)
    cap = WatchedCAP(network, **SETTINGS)
    compiled_step(cap)(batch)
    return cap, before, batch


def test_compiled_step_matches_the_slow_one(stepped):
    cap, before, batch = stepped
    loss, gradients, statistics = cap.repeat_slowly(before, batch, **SETTINGS)
    assert relative_error(cap.optimizer.gradients, gradients) < TOLERANCE
    assert float(cap.get_metrics_result()["loss"]) == pytest.approx(float(loss), rel=TOLERANCE)
    for found, expected in zip(cap.network.non_trainable_variables, statistics, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "mistake",
    [{"use_noise": False}, {"gamma": -0.01}, {"noise_off_before_backward": True}],
    ids=["no_noise", "reversed_noise", "noise_off_before_backward"],
)
def test_mistakes_with_the_noise_fail_that_comparison(stepped, mistake):
    cap, before, batch = stepped
    _, gradients, _ = cap.repeat_slowly(before, batch, **SETTINGS | mistake)
    assert relative_error(cap.optimizer.gradients, gradients) > 50 * TOLERANCE


def test_weights_are_bit_identical_at_learning_rate_zero(stepped):
    cap, before, _ = stepped
    assert flat(cap.network.trainable_weights).tobytes() == flat(before.trainable_weights).tobytes()


@pytest.mark.parametrize(
    "switches",
    [
        TRADES,
        TRADES | {"use_filter": True, "inner_distance": "se"},
        {"use_filter": False, "inner_distance": "ce", "beta": 5.0},
    ],
    ids=["trades", "filter_only_se_attack", "noise_only_ce_attack"],
)
def test_switches_match_the_slow_step(switches):
    cap = WatchedCAP(small_deit(), **SETTINGS | switches)
    batch = batch_for(cap.network)
    compiled_step(cap)(batch)
    _, gradients, _ = cap.repeat_slowly(cap.network, batch, **SETTINGS | switches)
    assert relative_error(cap.optimizer.gradients, gradients) < TOLERANCE


@pytest.mark.parametrize("build", [small_deit, small_visformer])
def test_noise_has_its_norm_moves_only_attention_kernels_and_raises_the_surrogate(build):
    network = build()
    before, (images, labels) = copy_of(network), batch_for(network)
    cap = CAP(network)
    cap.compile()
    with cap.perturbed_weights(samples_of(cap, images, labels)):
        noisy = copy_of(network)
    for moved, original in zip(noisy.weights, before.weights, strict=True):
        gamma = 1e-4 if original.path.endswith(("attn/qkv/kernel", "attn/proj/kernel")) else 0
        distance = np.linalg.norm(moved.numpy() - original.numpy())
        assert distance == pytest.approx(gamma * np.linalg.norm(original), rel=1e-3, abs=0)
    assert surrogate_loss(noisy, images, labels, 3) > surrogate_loss(before, images, labels, 3)


@pytest.mark.parametrize(("build", "passes"), [(small_deit, 15), (small_visformer, 16)])
def test_forward_passes_at_ten_attack_steps(build, passes):
    cap = WatchedCAP(build())
    cap.compile(optimizer="sgd")
    cap.train_step(batch_for(cap.network))
    assert cap.passes.numpy() == passes
    assert len(cap.trainable_weights) == len(cap.network.trainable_weights)


def test_warm_up_and_curriculum_follow_the_step_in_one_trace():
    cap = WatchedCAP(
        small_deit(), gamma=0.01, attack_steps=5, attack_ramp_steps=2, noise_warmup_steps=2
    )
    step, batch = compiled_step(cap), batch_for(cap.network)
    for steps, noise in (1, False), (3, False), (5, True), (5, True):
        cap.passes.assign(0)
        step(batch)
        assert cap.passes.numpy() == 3 + steps + 2 * noise
        _, gradients, _ = cap.repeat_slowly(
            cap.network, batch, gamma=0.01, attack_steps=steps, use_noise=noise
        )
        assert relative_error(cap.optimizer.gradients, gradients) < TOLERANCE
    assert step.experimental_get_tracing_count() == 1


def step_on_two_replicas(build, **settings):
    # The default collectives of two strategies in one process collide.
    strategy = tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    )
    with strategy.scope():
        cap = WatchedCAP(build(), batch_size=2, **settings)
        compiled_step(cap)
    batch = batch_for(cap.network)
    shards = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(batch))
    tf.function(lambda shard: strategy.run(cap.train_step, (shard,)))(next(iter(shards)))
    return cap, batch


def test_two_replicas_give_the_global_batch_s_loss_and_gradients():
    cap, batch = step_on_two_replicas(small_deit, **SETTINGS)
    loss, gradients, _ = cap.repeat_slowly(small_deit(), batch, **SETTINGS)
    assert relative_error(cap.optimizer.gradients, gradients) < TOLERANCE
    assert float(cap.get_metrics_result()["loss"]) == pytest.approx(float(loss), rel=TOLERANCE)


def test_two_replicas_take_a_warm_up_step_with_batch_norm():
    cap, _ = step_on_two_replicas(small_visformer, noise_warmup_steps=1, attack_ramp_steps=1)
    assert np.isfinite(flat(cap.optimizer.gradients)).all()
    for kernel, original in zip(
        attention_kernels(cap.network), attention_kernels(small_visformer()), strict=True
    ):
        np.testing.assert_array_equal(kernel.value.values, [original.numpy()] * 2)


def test_the_whole_step_compiles_under_xla():
    cap = CAP(small_deit(), inner_distance="ce", noise_warmup_steps=1, attack_ramp_steps=2)
    compiled_step(cap)
    step = tf.function(cap.train_step, jit_compile=True, autograph=False)
    assert all(np.isfinite(step(batch_for(cap.network))["loss"]) for _ in range(2))


def test_fit_lowers_the_loss():
    cap = CAP(small_deit(), attack_steps=2)
    cap.compile(optimizer=keras.optimizers.AdamW(0.01))
    history = cap.fit(*batch_for(cap.network), batch_size=4, epochs=15, verbose=0).history
    assert history.keys() == {"loss", "accuracy", "top_class_share"}
    assert history["loss"][-1] < history["loss"][0] / 2


def test_wrong_settings_get_a_hint():
    with pytest.raises(UserError, match="one of kl, se, ce"):
        CAP(small_deit(), inner_distance="l2")
    with pytest.raises(UserError, match="`outer_distance` is 'ce'"):
        CAP(small_deit(), outer_distance="ce")
    with pytest.raises(UserError, match="use_noise=False"):
        CAP(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]))

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.detection import (
    DetAdvProp,
    DetectionLoss,
    EfficientDet,
    MaxMaxAttack,
)
from keras_advrobust.detection.methods.attack_probe import AttackProbe
from keras_advrobust.layers import MAIN, norm_mode, split_norms
from keras_advrobust.training import Optimization, WeightAverage
from tests.detection import plain
from tests.detection.small_training import SEEDS, SIZE, make_batch, make_network, toy_model
from tests.smooth import smooth_networks


def branch_copy(network, name):
    """A separate plain network that holds one branch's weights."""
    copy = EfficientDet.from_config(network.get_config())
    copy.set_weights(network.get_weights())
    for source, target in zip(split_norms(network), split_norms(copy), strict=True):
        target.set_weights([weight.numpy() for weight in source.branches[name].weights])
    return copy


def plain_gradients(network, images, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(plain.losses(network(images, training=True), targets))
    return tape.gradient(loss, network.trainable_weights)


@smooth_networks()
def test_train_step_equals_a_plain_algorithm_1():
    network = make_network()
    images, targets = batch = make_batch(network.anchors(SIZE))
    recorded = tf.Variable(images)

    class RecordingAttack(MaxMaxAttack):
        def __call__(self, *arguments):
            result = super().__call__(*arguments)
            recorded.assign(result.images)
            return result

    model = DetAdvProp(network, RecordingAttack(epsilon=2), weight_decay=0.01, clip_norm=1e9)
    for weight in model.auxiliary_weights:  # so that the wrong branch would show
        weight.assign(weight * np.random.uniform(0.8, 1.2, weight.shape) + 0.05)
    main, auxiliary, attacked = (branch_copy(network, n) for n in (MAIN, *["adversarial"] * 2))
    model.compile(keras.optimizers.SGD(1.0, momentum=0.5))
    logs = model.train_on_batch(*batch, return_dict=True)
    # After one step at a rate of 1, the momentum holds minus the gradient.
    pairs = zip(model.trainable_weights, model.optimizer.momentums, strict=True)
    actual = {id(weight): -momentum.numpy() for weight, momentum in pairs}

    candidates, scores, input_gradients = [], [], []
    for which in range(2):
        with tf.GradientTape() as tape:
            tape.watch(images)
            loss = tf.reduce_sum(plain.losses(attacked(images, training=True), targets)[which])
        input_gradients.append(tape.gradient(loss, images).numpy())
        candidates.append(np.clip(images + 2 / 255 * np.sign(input_gradients[-1]), 0, 1))
        scores.append(sum(plain.losses(attacked(candidates[-1], training=True), targets)))
    winners = np.argmax(scores, 0)
    assert set(winners[[0, 1, 3]]) == {0, 1}
    assert logs["box_attack_wins"] == winners.mean()
    for row, winner in enumerate(winners):
        magnitude = np.abs(input_gradients[winner][row])
        decided = magnitude > 1e-4 * magnitude.max()  # below that, rounding picks the sign
        assert decided.mean() > 0.99
        np.testing.assert_allclose(
            recorded[row].numpy()[decided], candidates[winner][row][decided], atol=1e-6
        )

    decay = [0.01 * weight.numpy() * (weight.ndim > 1) for weight in main.trainable_weights]
    clean = plain_gradients(main, images, targets)
    adversarial = plain_gradients(auxiliary, recorded, targets)
    twins = {
        id(weight): twin
        for norm in split_norms(network)
        for weight, twin in zip(norm.weights, norm.branches["adversarial"].weights, strict=True)
    }
    expected = {}
    for weight, *terms in zip(network.trainable_weights, clean, adversarial, decay, strict=True):
        if id(weight) in twins:
            expected |= {id(weight): terms[0], id(twins[id(weight)]): terms[1]}
        else:
            expected[id(weight)] = sum(terms)
    assert actual.keys() == expected.keys()
    largest = max(np.abs(gradient).max() for gradient in expected.values())
    for key, gradient in expected.items():
        np.testing.assert_allclose(actual[key], gradient, rtol=0, atol=1e-4 * largest)


@pytest.mark.parametrize("targeted", [False, True])
def test_attack_stays_within_epsilon_and_changes_no_weight(targeted):
    model = DetAdvProp(make_network(), MaxMaxAttack(3, targeted))
    images, targets = make_batch(model.network.anchors(SIZE))
    before = model.get_weights()
    result = model.attacks[0](model.network, DetectionLoss(), images, targets, SEEDS)
    assert np.abs(result.images - images).max() == pytest.approx(3 / 255, abs=1e-6)
    assert 0 <= np.min(result.images) <= np.max(result.images) <= 1
    np.testing.assert_equal(model.get_weights(), before)


def test_targeted_attack_lowers_the_loss_of_its_random_targets(toy_batch):
    model, loss = toy_model(attack=MaxMaxAttack(targeted=True)), DetectionLoss()
    images, targets = toy_batch

    def forward(x):
        with norm_mode("adversarial", update_statistics=False):
            return model.network(x, training=True)

    wrong = loss.random_targets(forward(images), SEEDS)
    assert set(np.unique(wrong["classes"])) == {0, 1, 2}  # background anchors get a class too
    result = model.attacks[0](model.network, loss, images, targets, SEEDS)
    before, after = (np.array(plain.losses(forward(x), wrong)) for x in (images, result.images))
    winners, rows = result.winners.numpy(), range(4)
    assert (after[winners, rows] < before[winners, rows]).all()


def test_targeted_labels_are_fresh_at_each_step(toy_batch):
    model = toy_model(attack=MaxMaxAttack(targeted=True))
    first, again = (AttackProbe(model).measure(*toy_batch)["images"] for _ in range(2))
    model.optimizer.iterations.assign_add(1)
    np.testing.assert_array_equal(first, again)
    assert np.mean(first != AttackProbe(model).measure(*toy_batch)["images"]) > 0.2


def test_adversarial_images_never_reach_the_main_branch(toy_batch):
    models = (
        toy_model(attack=MaxMaxAttack(64), clip_norm=1e9),
        toy_model(attack=None, clip_norm=1e9),
    )
    for model in models:
        model.train_step(toy_batch)
    (robust,), (vanilla,) = (split_norms(model) for model in models)
    np.testing.assert_allclose(robust.get_weights(), vanilla.get_weights(), atol=1e-7)
    auxiliary = robust.branches["adversarial"]
    assert np.abs(auxiliary.moving_variance - robust.moving_variance).max() > 1e-3
    assert list(vanilla.branches) == [MAIN]


def test_each_gradient_is_clipped_and_then_all_together(toy_batch):
    gradients, _ = toy_model().compute_gradients(toy_batch)
    limit = float(np.median([np.linalg.norm(gradient) for gradient in gradients]))
    expected, _ = tf.clip_by_global_norm([tf.clip_by_norm(g, limit) for g in gradients], limit)
    model = toy_model(rate=1.0, clip_norm=limit)
    before = [weight.numpy() for weight in model.trainable_weights]
    model.train_step(toy_batch)
    for old, weight, gradient in zip(before, model.trainable_weights, expected, strict=True):
        np.testing.assert_allclose(old - weight.numpy(), gradient, atol=1e-6)


def test_fit_lowers_the_loss_and_leaves_the_ema_in_the_model(toy_batch):
    model, data = toy_model(), tf.data.Dataset.from_tensors(toy_batch)
    average = WeightAverage(model.weights)
    history = model.fit(
        data, shuffle=False, validation_data=data, epochs=8, callbacks=[average], verbose=0
    ).history
    assert history["loss"][-1] < history["loss"][0]
    assert history["val_loss"][-1] < history["val_loss"][0]
    flat = np.concatenate([weight.ravel() for weight in model.get_weights()])
    np.testing.assert_array_equal(flat, average.average)


def test_efficientdet_and_the_targeted_attack_lower_to_xla():
    model = DetAdvProp(make_network(), MaxMaxAttack(targeted=True))
    model.compile(Optimization("adam").build(4, steps=10, steps_per_epoch=1), micro_batch_size=2)
    step = tf.function(model.train_step, jit_compile=True, autograph=False)
    program = step.experimental_get_compiler_ir(make_batch(model.network.anchors(SIZE)))("hlo")
    assert "convolution" in program

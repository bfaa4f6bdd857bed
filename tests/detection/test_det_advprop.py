import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.detection import (
    DetAdvProp,
    DetectionLoss,
    EfficientDet,
    MaxMaxAttack,
    assign_targets,
)
from keras_advrobust.layers import MAIN, SplitBatchNormalization, norm_mode, split_norms
from keras_advrobust.training import Optimization, WeightAverage
from tests.detection import plain

SIZE = (160, 160)
SEED = tf.constant([1, 2])


def make_network():
    network = EfficientDet(3, "tiny")
    # At its first value the class loss is so flat that the box attack would always win.
    network.class_head.projection.bias.assign(tf.fill([27], -1.0))
    return network


def make_batch(anchors):
    """An image with many boxes, one with a single small box, an empty one, and one more."""
    grid = [[y, x, y + 36, x + 40] for y in range(0, 130, 40) for x in range(0, 130, 40)]
    labels = [grid, [[50, 60, 58, 70]], [], [[10, 20, 90, 120]]]
    targets = [
        assign_targets(anchors, np.reshape(boxes, (-1, 4)), np.arange(len(boxes)) % 3)
        for boxes in labels
    ]
    images = tf.clip_by_value(tf.random.uniform([4, *SIZE, 3], -0.05, 1.05), 0, 1)
    return images, tf.nest.map_structure(lambda *rows: tf.stack(rows), *targets)


class ToyDetector(keras.Model):
    """One BatchNorm and one anchor for each 32 pixels: quick to trace."""

    def __init__(self, **norm):
        super().__init__()
        self.layers_ = keras.Sequential(
            [
                keras.Input((*SIZE, 3)),
                keras.layers.AveragePooling2D(8),
                keras.layers.Conv2D(8, 4, 4),
                SplitBatchNormalization(**norm),
                keras.layers.Conv2D(7, 1, activation="tanh"),
                keras.layers.Reshape((25, 7)),
            ]
        )
        self.built = True

    def call(self, images, training=None):
        outputs = self.layers_(images, training=training)
        return {"class_logits": outputs[..., :3], "box_codes": outputs[..., 3:]}


@pytest.fixture
def toy_batch():
    corners = 32.0 * np.indices((5, 5)).reshape(2, -1).T
    return make_batch(np.hstack([corners, corners + 32]).astype("float32"))


def toy_model(rate=0.1, jit_compile=False, **options):
    keras.utils.set_random_seed(1)
    model = DetAdvProp(ToyDetector(), **options)
    model.compile(keras.optimizers.SGD(rate), jit_compile=jit_compile)
    return model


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


def test_train_step_equals_a_plain_algorithm_1():
    network = make_network()
    images, targets = batch = make_batch(network.anchors(SIZE))
    recorded = tf.Variable(images)

    def recording_attack(*arguments):
        result = MaxMaxAttack(epsilon=2)(*arguments)
        recorded.assign(result.images)
        return result

    model = DetAdvProp(network, recording_attack, weight_decay=0.01, clip_norm=1e9)
    for weight in model.auxiliary_weights:  # so that the wrong branch would show
        weight.assign(weight * np.random.uniform(0.8, 1.2, weight.shape) + 0.05)
    main, auxiliary, attacked = (branch_copy(network, n) for n in (MAIN, *["adversarial"] * 2))
    model.compile(keras.optimizers.SGD(1.0, momentum=0.5))
    model.optimizer.build(model.trainable_weights)
    logs = model.train_on_batch(*batch, return_dict=True)
    # After one step at a rate of 1, the momentum holds minus the gradient.
    pairs = zip(model.trainable_weights, model.optimizer.momentums, strict=True)
    actual = {id(weight): -momentum.numpy() for weight, momentum in pairs}

    candidates, scores, slopes = [], [], []
    for which in range(2):
        with tf.GradientTape() as tape:
            tape.watch(images)
            loss = tf.reduce_sum(plain.losses(attacked(images, training=True), targets)[which])
        slopes.append(tape.gradient(loss, images).numpy())
        candidates.append(np.clip(images + 2 / 255 * np.sign(slopes[-1]), 0, 1))
        scores.append(sum(plain.losses(attacked(candidates[-1], training=True), targets)))
    winners = np.argmax(scores, 0)
    assert set(winners[[0, 1, 3]]) == {0, 1}
    assert logs["box_attack_wins"] == winners.mean()
    for row, winner in enumerate(winners):
        slope = np.abs(slopes[winner][row])
        decided = slope > 1e-4 * slope.max()  # below that, rounding picks the sign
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
    result = model.attack(model.network, DetectionLoss(), images, targets, SEED)
    assert np.abs(result.images - images).max() == pytest.approx(3 / 255, abs=1e-6)
    assert 0 <= np.min(result.images) <= np.max(result.images) <= 1
    np.testing.assert_equal(model.get_weights(), before)


def test_targeted_attack_lowers_the_loss_of_its_random_targets(toy_batch):
    model, loss = toy_model(attack=MaxMaxAttack(targeted=True)), DetectionLoss()
    images, targets = toy_batch

    def forward(x):
        with norm_mode("adversarial", update_statistics=False):
            return model.network(x, training=True)

    wrong = loss.random_targets(forward(images), SEED)
    assert set(np.unique(wrong["classes"])) == {0, 1, 2}  # background anchors get a class too
    result = model.attack(model.network, loss, images, targets, SEED)
    before, after = (np.array(plain.losses(forward(x), wrong)) for x in (images, result.images))
    winners, rows = np.where(result.class_wins, 0, 1), range(4)
    assert (after[winners, rows] < before[winners, rows]).all()


def test_targeted_labels_are_fresh_at_each_step(toy_batch):
    model = toy_model(attack=MaxMaxAttack(targeted=True))
    first, again = (model.probe_attack(toy_batch)["images"] for _ in range(2))
    model.optimizer.iterations.assign_add(1)
    np.testing.assert_array_equal(first, again)
    assert np.mean(first != model.probe_attack(toy_batch)["images"]) > 0.2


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


def test_micro_batches_average_their_gradients(toy_batch):
    halves = [tf.nest.map_structure(lambda x, i=i: x[i : i + 2], toy_batch) for i in (0, 2)]
    expected = [toy_model().compute_gradients(half)[0] for half in halves]
    actual, _ = tf.function(toy_model(micro_batch_size=3).compute_gradients)(toy_batch)
    for gradient, first, second in zip(actual, *expected, strict=True):
        np.testing.assert_allclose(gradient, (first + second) / 2, atol=1e-5)


def test_two_replicas_take_the_step_of_two_micro_batches(toy_batch, two_replicas):
    single = toy_model(micro_batch_size=2, clip_norm=0.5)
    with two_replicas.scope():
        mirrored = toy_model(clip_norm=0.5)
    for model in single, mirrored:
        model.fit(tf.data.Dataset.from_tensors(toy_batch), verbose=0, shuffle=False)
    for actual, expected in zip(mirrored.trainable_weights, single.trainable_weights, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-5)


def test_xla_takes_the_same_step(toy_batch):
    options = {"attack": MaxMaxAttack(targeted=False), "micro_batch_size": 2}
    models = [toy_model(jit_compile=jit, **options) for jit in (True, False)]
    logs = [model.train_on_batch(*toy_batch, return_dict=True) for model in models]
    assert models[0].jit_compile
    assert logs[0] == pytest.approx(logs[1], rel=1e-3)


def test_fit_lowers_the_loss_and_leaves_the_average_in_the_model(toy_batch):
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
    model = DetAdvProp(make_network(), MaxMaxAttack(targeted=True), micro_batch_size=2)
    model.compile(Optimization("adam").build(4, steps=10, steps_per_epoch=1))
    model.optimizer.build(model.trainable_weights)
    step = tf.function(model.train_step, jit_compile=True, autograph=False)
    program = step.experimental_get_compiler_ir(make_batch(model.network.anchors(SIZE)))("hlo")
    assert "convolution" in program

"""Each overlay's step, against one worked out with a separate plain network for each branch."""

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.cli import config
from keras_advrobust.detection import DetAdvProp, MaxMaxAttack
from keras_advrobust.errors import UserError
from keras_advrobust.layers import MAIN, rng, split_norms
from tests.classification.small_training import GradientRecorder, relative_error
from tests.detection import plain
from tests.detection.small_training import ToyDetector, make_toy_batch
from tests.step.steps import gradients_of, take_step

EPSILON = 8 / 255
AUXILIARY = "adversarial"
SETTINGS = {
    **{name: ([f"variants/{name}.gin"], []) for name in ("loc", "cls", "det", "3bn", "single_bn")},
    **{name: ([f"variants/{name}.gin"], []) for name in ("object_anchors", "fast")},
    "max_max": ([], []),
    "targeted": ([], ["MaxMaxAttack.targeted=True"]),
    "three_steps": ([], ["ATTACK_STEPS=3"]),
}


def configured(name):
    overlays, params = SETTINGS[name]
    config.parse(["d0_ntg.gin", *overlays], ["EPSILON=8", "DetAdvProp.clip_norm=None", *params])
    keras.utils.set_random_seed(1)
    model = config.CONFIGURABLES["DetAdvProp"](ToyDetector(), weight_decay=0)
    gin.clear_config()
    for number, weight in enumerate(model.auxiliary_weights):  # so that the branches differ
        weight.assign(weight * (1.1 + 0.05 * number) + 0.05)
    return model, make_toy_batch()


class PlainStep:
    def __init__(self, model, batch):
        self.images, self.targets = batch
        (self.norm,) = split_norms(model.network)
        self.network, self.model = model.network, model
        self.terms = {id(weight): np.zeros(weight.shape) for weight in model.trainable_weights}

    def copy(self, branch):
        copy = ToyDetector()
        copy.set_weights(self.network.get_weights())
        split_norms(copy)[0].set_weights([w.numpy() for w in self.norm.branches[branch].weights])
        return copy

    def attack(self, mix, branch=AUXILIARY, steps=1, goal=None, rows=slice(None)):
        """`mix` weighs the class and box losses. Given a `goal`, the attack is targeted."""
        network, x = self.copy(branch), self.images[rows]
        targets = goal or {key: value[rows] for key, value in self.targets.items()}
        for _ in range(steps):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = np.float32(mix)[:, None] * tf.stack(
                    plain.losses(network(x, training=True), targets)
                )
            gradient_at_x = tape.gradient(loss, x).numpy()
            # What the `smooth` fixture makes of the sign.
            direction = np.clip(
                gradient_at_x / np.abs(gradient_at_x).mean((1, 2, 3), keepdims=True), -1, 1
            )
            step = direction * (-1 if goal else 1) * EPSILON / steps
            x = tf.clip_by_value(x + step, 0, 1)
        return x

    def max_max(self, branch=AUXILIARY, **options):
        pair, network = (
            [self.attack(mix, branch, **options) for mix in np.eye(2)],
            self.copy(branch),
        )
        scores = [sum(plain.losses(network(x, training=True), self.targets)) for x in pair]
        return tf.where((scores[0] >= scores[1])[:, None, None, None], *pair)

    def train(self, branch, images, rows=(0, 1, 2, 3), weight=1):
        network, targets = (
            self.copy(branch),
            {k: tf.gather(v, rows) for k, v in self.targets.items()},
        )
        positives = [1 + np.sum(each["classes"] >= 0) for each in (targets, self.targets)]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(plain.losses(network(images, training=True), targets))
            loss *= weight * positives[0] / positives[1]
        twins = dict(
            zip(map(id, self.norm.weights), self.norm.branches[branch].weights, strict=True)
        )
        gradients = tape.gradient(loss, network.trainable_weights)
        for variable, gradient in zip(self.network.trainable_weights, gradients, strict=True):
            self.terms[id(twins.get(id(variable), variable))] += gradient

    def random_goal(self, objects_only):
        seeds = rng.fold_in(rng.sample_seeds(0, 0, tf.range(4)), 2)
        goal = self.model.detection_loss.random_targets(self.network(self.images), seeds)
        if objects_only:
            goal["classes"] = np.where(self.targets["classes"] >= 0, goal["classes"], -1)
        return goal

    def gradients(self, name):
        if name == "single_bn":
            self.train(MAIN, tf.concat([self.images, self.max_max(MAIN)], 0), [0, 1, 2, 3] * 2)
        elif name == "fast":
            self.train(MAIN, self.images[2:], [2, 3], weight=2)
            self.train(AUXILIARY, self.attack([1, 0], rows=slice(2)), [0, 1], weight=2)
        else:
            self.train(MAIN, self.images)
            self.train(AUXILIARY, self.adversarial(name))
        if name == "3bn":
            self.train("adversarial_box", self.attack([0, 1], "adversarial_box"))
        return list(self.terms.values())

    def adversarial(self, name):
        mixes = {"cls": [1, 0], "3bn": [1, 0], "loc": [0, 1], "det": [1, 1]}
        if name in mixes:
            return self.attack(mixes[name])
        if name in ("targeted", "object_anchors"):
            return self.max_max(goal=self.random_goal(name == "object_anchors"))
        return self.max_max(steps=3 if name == "three_steps" else 1)


@pytest.fixture(scope="module")
def expected():
    return {name: PlainStep(*configured(name)).gradients(name) for name in SETTINGS}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_variant_takes_its_own_step_and_no_other_s(name, expected, smooth):
    model, batch = configured(name)
    model.compile(GradientRecorder(0.0))
    model.train_step(batch)
    found = gradients_of(model)
    assert relative_error(found, expected[name]) < 1e-4
    for other, gradients in expected.items():
        if other != name and len(gradients) == len(found):
            assert relative_error(found, gradients) > 1e-3, other


@pytest.mark.parametrize("name", SETTINGS)
def test_each_variant_takes_a_step_on_two_replicas(name, two_replicas, smooth):
    model, logs = take_step(lambda: configured(name), two_replicas)
    whole, batch = configured(name)
    whole.compile(GradientRecorder(0.0), micro_batch_size=2)
    assert logs == pytest.approx({k: float(v) for k, v in whole.train_step(batch).items()}, 1e-3)
    assert relative_error(gradients_of(model), gradients_of(whole)) < 1e-4


def test_a_loss_without_a_count_of_positives_is_averaged_over_the_images(toy_batch):
    def own_loss(outputs, labels):
        return [tf.reduce_sum(value**2, [1, 2]) * labels for value in outputs.values()]

    model = DetAdvProp(ToyDetector(), detection_loss=own_loss)
    model.compile("sgd")
    expected = np.mean(
        own_loss(model.network(toy_batch[0], training=True), np.ones(4, "float32"))[0]
    )
    assert float(model.train_step((toy_batch[0], tf.ones(4)))["class_loss"]) == pytest.approx(
        expected
    )


def test_a_weight_s_own_regularizer_counts_once(toy_batch):
    (plain_model, _), (model, _) = configured("cls"), configured("cls")
    weight = model.network.trainable_weights[0]
    weight.regularizer = keras.regularizers.L2(0.5)
    for each in plain_model, model:
        each.compile(GradientRecorder(0.0), micro_batch_size=2)
        each.train_step(toy_batch)
    index = [w is weight for w in model.trainable_weights].index(True)
    added = gradients_of(model)[index] - gradients_of(plain_model)[index]
    np.testing.assert_allclose(added, weight.numpy(), atol=1e-5)


@pytest.mark.parametrize(
    "settings", [{"losses": "class"}, {"losses": []}, {"steps": 0}, {"object_anchors_only": True}]
)
def test_wrong_settings_are_named(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        MaxMaxAttack(**settings)

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.classification import CleanTraining, FastAdversarialTraining
from keras_advrobust.errors import UserError
from tests.classification.small_training import batch_for, compiled_step, relative_error, samples_of

SLOPES = np.resize(np.float32([1, -1, -1]), (8, 8, 3))


def linear_network(classes=3):
    """Class 0 gains along SLOPES, and the other logits are 0."""
    layers = [keras.Input(SLOPES.shape), keras.layers.Flatten(), keras.layers.Dense(classes)]
    network = keras.Sequential(layers)
    network.set_weights([np.outer(0.01 * SLOPES, np.eye(classes)[0]), np.zeros(classes)])
    return network


def cross_entropy_gradients(network, images, labels):
    error = (tf.nn.softmax(network(images)) - tf.one_hot(labels, 3)).numpy() / len(labels)
    return [np.reshape(images, (len(labels), -1)).T @ error, error.sum(0)]


def test_clean_training_minimises_the_cross_entropy():
    method = CleanTraining(linear_network())
    batch = batch_for(method.network)
    compiled_step(method)(batch)
    expected = cross_entropy_gradients(method.network, *batch)
    assert relative_error(method.optimizer.gradients, expected) < 1e-5


def test_fast_training_uses_one_step_from_a_uniform_start_within_a_rising_epsilon():
    method = FastAdversarialTraining(linear_network(), epsilon=8, epsilon_ramp_steps=4)
    step, (images, labels) = compiled_step(method), batch_for(method.network)
    harmful = np.where(labels.numpy()[:, None, None, None] == 0, -SLOPES, SLOPES)
    for epsilon in 2, 4, 6, 8, 8:
        attacked = method.attack(samples_of(method, images, labels))
        relative = (attacked - images).numpy() * harmful * 255 / epsilon
        # Uniform in [-1, 1], moved by 1.25 and capped at 1.
        assert relative.min() == pytest.approx(0.25, abs=0.02)
        assert relative.max() == pytest.approx(1, abs=1e-4)
        assert np.mean(relative > 0.999) == pytest.approx(0.625, abs=0.06)
        step((images, labels))
        expected = cross_entropy_gradients(method.network, attacked, labels)
        assert relative_error(method.optimizer.gradients, expected) < 1e-5
    assert step.experimental_get_tracing_count() == 1


def test_random_starts_depend_on_the_seed_and_the_step_alone():
    def attack(seed, step):
        method = FastAdversarialTraining(linear_network(), seed=seed)
        method.compile(optimizer="sgd")
        method.optimizer.iterations.assign(step)
        images, labels = batch_for(method.network)
        return method.attack(samples_of(method, images, labels)).numpy().tobytes()

    assert attack(0, 1) == attack(0, 1)
    assert len({attack(0, 1), attack(1, 0), attack(0, 0)}) == 3


def test_metrics_run_until_they_are_reset_and_show_a_constant_prediction():
    method = CleanTraining(linear_network())
    step = compiled_step(method)
    class_0, class_1 = (np.stack([0.5 + sign * 0.5 * SLOPES] * 2) for sign in (1, -1))
    labels = np.array([0, 1])
    assert step((class_0, labels))["top_class_share"] == 1
    logs = step((class_1, np.array([1, 1])))
    assert (logs["top_class_share"], logs["accuracy"]) == (0.5, 0.75)
    method.reset_metrics()
    logs = step((class_1, labels))
    assert (logs["top_class_share"], logs["accuracy"]) == (1, 0.5)


def test_fit_validates_on_clean_images():
    method = FastAdversarialTraining(linear_network())
    method.compile(optimizer=keras.optimizers.SGD(0.0))
    images, labels = batch_for(method.network)
    history = method.fit(images, labels, validation_data=(images, labels), verbose=0).history
    clean = keras.losses.sparse_categorical_crossentropy(labels, method(images), from_logits=True)
    assert history["val_loss"] == pytest.approx([np.mean(clean)])
    assert history["loss"][0] > history["val_loss"][0]


def test_wrong_input_gets_a_hint():
    method = CleanTraining(linear_network())
    images, labels = batch_for(method.network)
    step = compiled_step(method)
    with pytest.raises(UserError, match="by 255"):
        method.train_step((tf.cast(images, tf.uint8), labels))
    with pytest.raises(UserError, match="integer class index"):
        method.train_step((images, tf.one_hot(labels, 4)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Scale the images to \[0, 1\]"):
        step((images * 255, labels))
    with pytest.raises(tf.errors.InvalidArgumentError, match="from 0 to 2"):
        step((images, labels + 1))
    with pytest.raises(UserError, match="one logit for each class"):
        CleanTraining(linear_network(classes=1))

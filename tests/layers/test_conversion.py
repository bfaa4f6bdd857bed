import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.layers import BatchNormalization, Conv2D

from keras_advrobust.detection import DetAdvProp, EfficientDet
from keras_advrobust.errors import UserError
from keras_advrobust.layers import (
    SplitBatchNormalization,
    add_branch,
    convert_to_plain,
    convert_to_split,
    norm_mode,
    split_norms,
)
from keras_advrobust.utils.private_api import all_layers
from tests.plain_keras import outputs_without_this_package

IMAGES = np.random.default_rng(0).uniform(size=(4, 32, 32, 3)).astype("float32")


def sequential(**norm):
    return keras.Sequential([keras.Input((32, 32, 3)), Conv2D(3, 1), BatchNormalization(**norm)])


def functional_with_a_shared_layer():
    images, shared = keras.Input((32, 32, 3)), BatchNormalization()
    return keras.Model(images, shared(sequential()(shared(images))))


def with_a_mask():
    rows = [keras.layers.Reshape((-1, 3)), keras.layers.ReLU(threshold=0.7), keras.layers.Masking()]
    return keras.Sequential([keras.Input((32, 32, 3)), *rows, BatchNormalization()])


class Subclassed(keras.Model):
    """Has no config, as it is given a layer."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.norms = [BatchNormalization(), BatchNormalization(trainable=False)]
        self.by_name = {"last": BatchNormalization(momentum=0.5, epsilon=0.1)}

    def call(self, x):
        return self.by_name["last"](self.norms[1](self.norms[0](self.inner(x))))


MODELS = {
    "sequential": sequential,
    "shared and nested": functional_with_a_shared_layer,
    "subclassed": lambda: Subclassed(functional_with_a_shared_layer()),
    "no centre": lambda: sequential(center=False),
    "no scale": lambda: sequential(scale=False),
    "axis 1": lambda: sequential(axis=1),
    "axis -2": lambda: sequential(axis=-2, center=False, scale=False),
    "masked": with_a_mask,
}


def with_random_weights(make):
    model, random = make(), np.random.default_rng(1)
    model(IMAGES)
    model.set_weights([random.uniform(0.5, 1.5, weight.shape) for weight in model.weights])
    return model


def assert_close(values, expected):
    for value, wanted in zip(values, expected, strict=True):
        np.testing.assert_allclose(value, wanted, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_computes_and_learns_as_keras_does(name):
    def behaviour(model):
        with tf.GradientTape() as tape:
            outputs = model(IMAGES, training=True)
            loss = tf.reduce_mean(tf.sin(outputs))
        gradients = tape.gradient(loss, model.trainable_weights)
        return [outputs, *gradients, *model.get_weights(), model(IMAGES)]

    plain, model = with_random_weights(MODELS[name]), with_random_weights(MODELS[name])
    convert_to_split(model)
    assert len(split_norms(model)) == sum(type(x) is BatchNormalization for x in all_layers(plain))
    assert_close(behaviour(model), behaviour(plain))

    before, auxiliary = model.get_weights(), add_branch(model, "other")
    copies = [weight.numpy() for weight in auxiliary]
    with norm_mode("other"):
        outputs = tf.function(model, autograph=False)(tf.constant(IMAGES), training=True)
    assert_close([outputs], [plain(IMAGES, training=True)])
    np.testing.assert_equal(model.get_weights(), before)
    assert any(
        (weight.numpy() != copy).any() for weight, copy in zip(auxiliary, copies, strict=True)
    )

    convert_to_plain(model)
    plain.set_weights(before)
    assert [type(x) for x in all_layers(model)] == [type(x) for x in all_layers(plain)]
    np.testing.assert_array_equal(model(IMAGES, training=True), plain(IMAGES, training=True))


def test_settings_reach_the_auxiliary_branch_and_survive_the_way_back():
    model = sequential(gamma_constraint="non_neg", beta_regularizer="l2", trainable=False)
    config = model.get_config()
    convert_to_split(model)
    convert_to_split(model)  # a second call changes nothing
    gamma, *_ = auxiliary = add_branch(model, "other")
    assert not any(weight.trainable for weight in auxiliary)
    assert isinstance(gamma.constraint, keras.constraints.NonNeg)
    convert_to_plain(model)
    assert model.get_config() == config


def test_files_saved_while_split_load_again(tmp_path):
    model = with_random_weights(functional_with_a_shared_layer)
    convert_to_split(model)
    add_branch(model, "other")
    model.save(tmp_path / "split.keras")
    loaded = keras.saving.load_model(tmp_path / "split.keras")
    assert len(split_norms(loaded)) == 2
    np.testing.assert_array_equal(loaded(IMAGES), model(IMAGES))

    model, plain = with_random_weights(MODELS["subclassed"]), MODELS["subclassed"]()
    convert_to_split(model)
    model.save_weights(tmp_path / "split.weights.h5")
    plain(IMAGES)
    plain.load_weights(tmp_path / "split.weights.h5")
    np.testing.assert_equal(plain.get_weights(), model.get_weights())


@pytest.mark.slow
def test_a_keras_application_gives_the_same_outputs_there_and_back(tmp_path):
    model = keras.applications.MobileNetV2((32, 32, 3), 0.35, include_top=False, weights=None)
    for layer in model.layers:
        if isinstance(layer, BatchNormalization):
            layer.momentum = 0.0
    model(IMAGES, training=True)  # fits the statistics, or the outputs would all be near 0
    expected = model(IMAGES).numpy()
    assert expected.std() > 0.1

    convert_to_split(model)
    assert len(split_norms(model)) == 52
    np.testing.assert_array_equal(model(IMAGES), expected)
    convert_to_plain(model)
    model.save(tmp_path / "plain.keras")
    (outputs,) = outputs_without_this_package(tmp_path / "plain.keras", IMAGES)
    np.testing.assert_allclose(outputs, expected, atol=1e-6)


class OwnNorm(BatchNormalization):
    pass


class Traced(keras.Layer):
    def __init__(self):
        super().__init__()
        self.inner = sequential()

    @tf.function
    def call(self, x):
        return self.inner(x)


@pytest.mark.parametrize(
    ("make_layer", "is_called", "message"),
    [
        (OwnNorm, True, "its class is OwnNorm"),
        (BatchNormalization, False, "not built"),
        (lambda: BatchNormalization(dtype="float64"), True, "float64"),
        (Traced, True, "is a tf.function"),
    ],
)
def test_a_model_that_cannot_be_converted_is_left_as_it_was(make_layer, is_called, message):
    model = Subclassed(make_layer())
    if is_called:
        model(IMAGES)
    with pytest.raises(UserError, match=message):
        convert_to_split(model)
    assert not split_norms(model)


def test_mistakes_are_explained():
    no_norm = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.GroupNormalization(1)])
    for call in convert_to_split, DetAdvProp:
        with pytest.raises(UserError, match="has no BatchNormalization"):
            call(no_norm)
    with pytest.raises(UserError, match="convert_to_split"):
        DetAdvProp(sequential())
    for layer in EfficientDet(1, "tiny"), type("OwnSplitNorm", (SplitBatchNormalization,), {})():
        with pytest.raises(UserError, match="has no plain form"):
            convert_to_plain(layer)
    with pytest.raises(UserError, match="not built"):
        convert_to_plain(SplitBatchNormalization())

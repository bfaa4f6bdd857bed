import json

import keras
import pytest
import tensorflow as tf

from keras_advrobust.attacks import AutoAttack, check_gradient_masking


def with_preprocessing(function, model):
    shape = model.input_shape[1:]
    return keras.Sequential([keras.Input(shape), keras.layers.Lambda(function, shape), model])


def suspicious(model, case, **options):
    findings = check_gradient_masking(model, case.images, case.labels, epsilon=6, **options)
    assert json.loads(json.dumps(findings)) == findings
    return {finding["check"]: finding["value"] for finding in findings if finding["suspicious"]}


def test_an_ordinary_model_passes_however_confident_it_is(linear):
    case = linear(2)
    assert not suspicious(case.model(activation="softmax", scale=1000), case, batch_size=40)


def test_rounding_the_input_is_detected(linear):
    case = linear(2)
    model = with_preprocessing(lambda images: tf.round(images * 255) / 255, case.model())
    found = suspicious(model, case)
    assert found.keys() == {"zero_gradient", "unlimited_budget", "black_box"}
    assert found["zero_gradient"] == 1

    result = AutoAttack(model, steps=2, queries=50)(case.images, case.labels, epsilon=6)
    accuracy = result.notes["accuracy_after"]
    assert (
        suspicious(model, case, autoattack=result)["black_box"]
        == accuracy["fab"] - accuracy["square"]
    )


def test_a_gradient_that_is_right_only_near_the_data_is_detected(linear):
    case = linear(2)

    def mislead(images):
        distances = tf.reduce_max(abs(images[:, None] - case.images), [2, 3, 4])
        near = tf.reduce_min(distances, 1)[:, None, None, None] < 4 / 255
        return tf.where(near, images, tf.stop_gradient(2 * images) - images)

    assert {"single_step", "smaller_budget"} <= suspicious(
        with_preprocessing(mislead, case.model()), case
    ).keys()


@pytest.mark.parametrize(
    ("check", "function"),
    [
        ("constant_answer", lambda logits: logits + tf.constant([1000.0, 0.0])),
        ("random_output", lambda logits: logits + tf.random.normal(tf.shape(logits))),
        ("hidden_logits", lambda logits: (tf.nn.softmax(logits) + tf.nn.softmax(2 * logits)) / 2),
    ],
)
def test_a_misleading_output_is_detected(linear, check, function):
    case = linear(2)
    assert check in suspicious(case.model(keras.layers.Lambda(function)), case, sample_size=4)

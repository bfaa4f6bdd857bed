import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.classification import Preprocessing, SliceClassifier
from keras_advrobust.detection import Detector
from keras_advrobust.serving.saved_model import serving, write_saved_model
from tests.evaluation.toys import SIZE, Patches


def convolution(images):
    """Fails on an empty batch on every machine, as real convolutions do on some."""
    with tf.control_dependencies([tf.debugging.assert_positive(tf.shape(images)[0])]):
        return tf.nn.conv2d(images, tf.eye(3)[None, None], 1, "SAME")


class ConvolvedPatches(Patches):
    def call(self, images):
        return super().call(convolution(images))


def detector():
    return Detector(ConvolvedPatches(2), {0: "a", 1: "b"}, SIZE)


def classifier():
    first = keras.Input((8, 8, 3)), keras.layers.Lambda(convolution, output_shape=(8, 8, 3))
    network = keras.Sequential([*first, keras.layers.Flatten(), keras.layers.Dense(2)])
    return SliceClassifier(network, ["a", "b"], Preprocessing(8))


@pytest.mark.parametrize("make", [detector, classifier])
def test_every_signature_returns_no_rows_for_no_rows(make, tmp_path):
    model = make()
    signatures = model.signatures()
    write_saved_model(model.network, signatures, tmp_path)
    with serving(tmp_path) as serve:
        for name, signature in signatures.items():
            spec = signature.spec
            example = signature.example.numpy()
            usual = serve(name, {spec.name: example})
            assert {len(rows) for rows in usual.values()} == {len(example)}
            expected = {key: ((0, *rows.shape[1:]), rows.dtype) for key, rows in usual.items()}
            for empty in example[:0], np.zeros([side or 0 for side in spec.shape], example.dtype):
                response = serve(name, {spec.name: empty})
                assert {key: (rows.shape, rows.dtype) for key, rows in response.items()} == expected

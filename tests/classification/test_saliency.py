import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.attacks import Classifier
from keras_advrobust.classification.drawing import saliency


def test_a_linear_models_saliency_is_its_largest_weight_over_the_channels():
    model = keras.Sequential(
        [keras.Input((4, 5, 3)), keras.layers.Flatten(), keras.layers.Dense(2)]
    )
    weights = model.get_weights()[0].T.reshape(2, 4, 5, 3)
    maps = tf.function(saliency)(Classifier(model), tf.random.uniform([3, 4, 5, 3]), [1, 0, 1])
    np.testing.assert_allclose(maps, np.abs(weights).max(-1)[[1, 0, 1]], rtol=1e-6)

import keras
import numpy as np
import pytest

from keras_advrobust.classification.methods.weight_noise import weight_noise


@pytest.mark.parametrize("scale", [1.0, 1e-30, 0.0])
def test_noise_follows_the_direction_however_small_it_is(scale):
    kernel = keras.Variable([3.0, 4.0])
    with weight_noise([[kernel]], [np.float32([-scale, 0])], gamma=0.1):
        np.testing.assert_allclose(kernel, [2.5 if scale else 3, 4])
    np.testing.assert_array_equal(kernel, [3, 4])


def test_noise_comes_off_after_an_error():
    kernel = keras.Variable([3.0, 4.0])
    with pytest.raises(KeyError), weight_noise([[kernel]], [np.float32([1, 0])], gamma=0.1):
        raise KeyError
    np.testing.assert_array_equal(kernel, [3, 4])

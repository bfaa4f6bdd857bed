import numpy as np
import pytest

from keras_advrobust.classification.methods.cap import self_guided_filter


def filter_window_by_window(image, radius, temperature):
    """Fits a line in every window of [H, W], then averages the lines that cover each pixel."""
    predictions = {pixel: [] for pixel in np.ndindex(image.shape)}
    for centre in predictions:
        window = [p for p in predictions if np.abs(np.subtract(p, centre)).max() <= radius]
        values = np.array([image[pixel] for pixel in window], "float64")
        slope = values.var() / (values.var() + temperature)
        for pixel, value in zip(window, values, strict=True):
            predictions[pixel].append(slope * value + (1 - slope) * values.mean())
    return np.reshape([np.mean(each) for each in predictions.values()], image.shape)


@pytest.mark.parametrize(("radius", "temperature"), [(2, 0.003), (1, 0.02)])
def test_matches_a_direct_computation(radius, temperature):
    images = np.random.default_rng(0).uniform(0.2, 0.4, (2, 7, 10, 2)).astype("float32")
    images[:, :, 6:] += 0.5
    filtered = self_guided_filter(images, radius, temperature).numpy()
    for image, channel in np.ndindex(2, 2):
        expected = filter_window_by_window(images[image, ..., channel], radius, temperature)
        np.testing.assert_allclose(filtered[image, ..., channel], expected, atol=1e-5)


def test_smooths_noise_and_keeps_an_edge():
    edge = np.broadcast_to(np.repeat([0.1, 0.9], 16)[:, None], (1, 32, 32, 1))
    noise = np.random.default_rng(0).normal(0, 0.02, edge.shape)
    error = self_guided_filter((edge + noise).astype("float32")).numpy() - edge
    assert error[:, :, :10].std() < 0.01
    assert np.abs(error).max() < 0.1

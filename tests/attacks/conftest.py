import dataclasses

import keras
import numpy as np
import pytest

SHAPE = (4, 5, 3)


@dataclasses.dataclass
class LinearCase:
    """A linear classifier and images that it gets right, with what can be worked out exactly."""

    kernel: np.ndarray
    bias: np.ndarray
    images: np.ndarray

    @property
    def logits(self):
        return self.images.reshape(len(self.images), -1) @ self.kernel + self.bias

    @property
    def labels(self):
        return self.logits.argmax(1)

    def model(self, *head, activation=None, scale=1, lone_logit=False):
        weights = [self.kernel * scale, self.bias * scale]
        if lone_logit:
            weights = [np.diff(weight) for weight in weights]
        dense = keras.layers.Dense(len(weights[1]), activation)
        model = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), dense, *head])
        dense.set_weights(weights)
        return model

    def exactly_robust(self, epsilon):
        """Each wrong class has its largest margin in one corner of the epsilon ball."""
        flat = self.images.reshape(len(self.images), -1, 1)
        low, high = np.clip(flat - epsilon / 255, 0, 1), np.clip(flat + epsilon / 255, 0, 1)
        slopes = self.kernel - self.kernel.T[self.labels, :, None]
        margins = np.maximum(low * slopes, high * slopes).sum(1)
        return (margins + self.bias - self.bias[self.labels, None]).max(1) <= 0


@pytest.fixture(scope="session")
def linear():
    def make(num_classes, image_count=60):
        random = np.random.default_rng(num_classes)
        kernel = random.normal(size=(np.prod(SHAPE), num_classes))
        # A third of the values are 0 or 1, so that the pixel range limits the attack.
        images = np.clip(random.uniform(-0.25, 1.25, (image_count, *SHAPE)), 0, 1)
        return LinearCase(kernel, -kernel.sum(0) / 2, images.astype(np.float32))

    return make


@pytest.fixture
def curved():
    """A 5-class network with no kinks, whose gradient changes much within 16/255."""
    first = keras.initializers.RandomNormal(stddev=1.5, seed=1)
    model = keras.Sequential(
        [
            keras.Input(SHAPE),
            keras.layers.Flatten(),
            keras.layers.Rescaling(2, -1),
            keras.layers.Dense(24, keras.ops.sin, kernel_initializer=first),
            keras.layers.Dense(5),
        ]
    )
    images = np.random.default_rng(0).random((6, *SHAPE), np.float32)
    # The bias keeps every image correct, so that whole trajectories can be compared.
    model.layers[-1].bias.assign([15, 0, 0, 0, 0])
    return model, images, np.zeros(len(images), int)

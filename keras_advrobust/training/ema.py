"""An exponential moving average (EMA) of a model's weights, BatchNorm statistics included."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.layers.mode import ramped_decay


class WeightAverage(keras.callbacks.Callback):
    """Keeps an EMA of weights. In `fit`, it updates after each batch and ends up in the model.

    Args:
        weights: The variables to average, usually `model.weights`.
        decay: The upper limit. Update t uses min(decay, (1 + t) / (10 + t)), so that a short run
            still gets a useful average.
    """

    def __init__(self, weights: Sequence[keras.Variable], decay: float = 0.9998) -> None:
        super().__init__()
        self._weights = list(weights)
        self._decay = decay
        # One flat variable updates in a few ops. One variable per weight would take thousands.
        self.average = tf.Variable(self._flatten(), trainable=False)
        self.updates = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._update = tf.function(self.update, autograph=False)

    def update(self) -> None:
        decay = ramped_decay(self._decay, self.updates)
        self.average.assign_add((1 - decay) * (self._flatten() - self.average))
        self.updates.assign_add(1)

    def is_finite(self) -> bool:
        return bool(tf.reduce_all(tf.math.is_finite(self.average)))

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Loads the EMA into the model, and restores the training weights exactly on exit."""
        training_weights = self._flatten()
        try:
            self._assign(self.average)
            yield
        finally:
            self._assign(training_weights)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._update()

    def on_train_end(self, logs: Any = None) -> None:
        self._assign(self.average)

    def _flatten(self) -> tf.Tensor:
        return tf.concat([tf.reshape(weight.value, [-1]) for weight in self._weights], 0)

    def _assign(self, flat: tf.Tensor) -> None:
        parts = tf.split(flat, [math.prod(weight.shape) for weight in self._weights])
        for weight, part in zip(self._weights, parts, strict=True):
            weight.assign(tf.reshape(part, weight.shape))

"""A moving average of a model's weights, BatchNorm statistics included."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.layers.mode import ramped_decay


class WeightAverage(keras.callbacks.Callback):
    """Averages `weights` with a decay that ramps up, so that short runs get a useful average.

    As a callback of `fit`, it updates after each batch and leaves the average in the model.
    """

    def __init__(self, weights: Sequence[keras.Variable], decay: float = 0.9998) -> None:
        super().__init__()
        self._weights = list(weights)
        self._decay = decay
        # One flat variable takes a few operations to update, where one for each takes thousands.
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
        """Puts the average in the model, and afterwards the exact weights that were there."""
        raw = self._flatten()
        try:
            self._assign(self.average)
            yield
        finally:
            self._assign(raw)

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

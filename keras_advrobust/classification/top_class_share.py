"""The metric that shows a collapse to a near-constant answer."""

import keras
import tensorflow as tf


class TopClassShare(keras.metrics.Metric):
    """The share of all predictions since the last reset that went to the commonest class."""

    def __init__(self, num_classes: int, name: str = "top_class_share") -> None:
        super().__init__(name=name)
        self.counts = self.add_variable((num_classes,), "zeros", name="counts")

    def update_state(self, predictions_per_class: tf.Tensor) -> None:
        self.counts.assign_add(predictions_per_class)

    def result(self) -> tf.Tensor:
        return tf.math.divide_no_nan(tf.reduce_max(self.counts), tf.reduce_sum(self.counts))

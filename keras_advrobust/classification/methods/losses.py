"""The losses [B] between a reference distribution [B, C] and the softmax of logits [B, C]."""

import tensorflow as tf


def cross_entropy(probabilities: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.nn.softmax_cross_entropy_with_logits(probabilities, logits)


def squared_error(probabilities: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Summed over the classes, so at most 2."""
    return tf.reduce_sum(tf.square(tf.nn.softmax(logits) - probabilities), axis=-1)


def kl_between(reference_logits: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """KL(reference ‖ other). It starts from logits so that it never takes the logarithm of 0."""
    log_reference = tf.nn.log_softmax(reference_logits)
    log_ratio = log_reference - tf.nn.log_softmax(logits)
    return tf.reduce_sum(tf.exp(log_reference) * log_ratio, axis=-1)


def squared_error_between(reference_logits: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return squared_error(tf.nn.softmax(reference_logits), logits)

"""What attacks raise. Each maps logits [B, classes] and int32 classes [B] to losses [B]."""

import tensorflow as tf

_TINY = 1e-12


def is_fooled(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.argmax(logits, axis=1, output_type=tf.int32) != labels


def log_odds_of_error(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Stands in for cross-entropy, which is its softplus.

    The two rank candidates alike and have the same gradient direction, so an attack takes the
    same steps. But this gradient does not round to zero when the model is very sure.
    """
    return tf.reduce_logsumexp(_wrong_logits(logits, labels), axis=1) - _pick(logits, labels)


def margin(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The lead of the best wrong class over the true one: positive when the model is wrong."""
    return tf.reduce_max(_wrong_logits(logits, labels), axis=1) - _pick(logits, labels)


def targeted_margin(logits: tf.Tensor, labels: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return _pick(logits, targets) - _pick(logits, labels)


def dlr(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The difference-of-logits ratio. It needs 3 classes."""
    top = tf.math.top_k(logits, 3).values
    return margin(logits, labels) / (top[:, 0] - top[:, 2] + _TINY)


def targeted_dlr(logits: tf.Tensor, labels: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """The targeted difference-of-logits ratio. It needs 4 classes."""
    top = tf.math.top_k(logits, 4).values
    spread = top[:, 0] - (top[:, 2] + top[:, 3]) / 2
    return targeted_margin(logits, labels, targets) / (spread + _TINY)


def _is_class(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    return tf.range(tf.shape(logits)[1]) == classes[:, None]


def _pick(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.where(_is_class(logits, classes), logits, 0.0), axis=1)


def _wrong_logits(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.where(_is_class(logits, labels), logits.dtype.min, logits)

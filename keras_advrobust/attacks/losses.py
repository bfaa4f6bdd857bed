"""The losses that attacks maximise. Each maps logits [B, classes] and int32 labels [B] to [B]."""

import tensorflow as tf

_DLR_EPSILON = 1e-12


def is_fooled(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.argmax(logits, axis=1, output_type=tf.int32) != labels


def log_odds_of_error(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Replaces the cross-entropy, which is the softplus of this loss.

    The two rank candidates alike and have the same gradient direction, so an attack takes the
    same steps. But this gradient does not round to zero when the model is very confident.
    """
    return tf.reduce_logsumexp(_wrong_logits(logits, labels), axis=1) - _class_logit(logits, labels)


def margin(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The largest wrong logit minus the true one, which is positive when the model is fooled."""
    return tf.reduce_max(_wrong_logits(logits, labels), axis=1) - _class_logit(logits, labels)


def targeted_margin(logits: tf.Tensor, labels: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return _class_logit(logits, targets) - _class_logit(logits, labels)


def dlr(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The difference-of-logits ratio (DLR). It needs 3 classes."""
    top = tf.math.top_k(logits, 3).values
    return margin(logits, labels) / (top[:, 0] - top[:, 2] + _DLR_EPSILON)


def targeted_dlr(logits: tf.Tensor, labels: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """The targeted difference-of-logits ratio. It needs 4 classes."""
    top = tf.math.top_k(logits, 4).values
    scale = top[:, 0] - (top[:, 2] + top[:, 3]) / 2
    return targeted_margin(logits, labels, targets) / (scale + _DLR_EPSILON)


def _is_class(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    return tf.range(tf.shape(logits)[1]) == classes[:, None]


def _class_logit(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.where(_is_class(logits, classes), logits, 0.0), axis=1)


def _wrong_logits(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.where(_is_class(logits, labels), logits.dtype.min, logits)

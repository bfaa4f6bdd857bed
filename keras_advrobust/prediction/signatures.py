"""Builds the SavedModel signatures of both tasks."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_advrobust.interfaces import Signature
from keras_advrobust.io.images import allow_empty_batch

IMAGE_BYTES = tf.TensorSpec([None], tf.string, "image_bytes")
_EXAMPLE_SHAPE = 1, 120, 160, 3  # fills in the dimensions that a signature leaves open


def make_signature(
    serve: Callable[[tf.Tensor], dict[str, tf.Tensor]],
    spec: tf.TensorSpec,
    compared_outputs: Sequence[str],
    value_range: tuple[float, float] = (0, 255),
) -> Signature:
    """`spec` is of encoded images [B], or of [B, H, W, C] or [B, H, W] in `value_range`."""
    example = _example_input(spec, *value_range)
    return Signature(allow_empty_batch(serve, spec), spec, example, compared_outputs)


def _example_input(spec: tf.TensorSpec, low: float, high: float) -> tf.Tensor:
    """Blocks of random colours, so that no user's image ends up in an export."""
    if spec.dtype == tf.string:
        pixels = _example_input(tf.TensorSpec(_EXAMPLE_SHAPE, tf.uint8), low, high)[0]
        return tf.stack([tf.io.encode_jpeg(pixels), tf.io.encode_png(pixels[::-1, :100])])
    shape = [size or default for size, default in zip(spec.shape, _EXAMPLE_SHAPE, strict=False)]
    values = tf.image.resize(np.random.default_rng(0).random((1, 8, 8, 3)), shape[1:3], "nearest")
    values = values if len(shape) == 4 else values[..., 0]
    return tf.cast((high - low) * values + low, spec.dtype)

"""The requests that TF Serving runs before a version takes traffic."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from keras_advrobust.interfaces import Signature

_OPEN_SIZES = 1, 120, 160, 3  # batch, height, width and channels, where a signature takes any


def example_input(spec: tf.TensorSpec) -> tf.Tensor:
    """Blocks of random colours, so that no user's image ends up in an export."""
    if spec.dtype == tf.string:
        pixels = example_input(tf.TensorSpec(_OPEN_SIZES, tf.uint8))[0]
        return tf.stack([tf.io.encode_jpeg(pixels), tf.io.encode_png(pixels[::-1, :100])])
    shape = [size or default for size, default in zip(spec.shape, _OPEN_SIZES, strict=False)]
    values = tf.image.resize(np.random.default_rng(0).random((1, 8, 8, 3)), shape[1:3], "nearest")
    if spec.name == "hounsfield":
        values = 2000 * values[..., 0] - 1000
    return tf.cast(255 * values if spec.dtype == tf.uint8 else values, spec.dtype)


def write_warm_up(
    saved_model: Path, signatures: Mapping[str, Signature], examples: Mapping[str, tf.Tensor]
) -> None:
    """One request for each signature, since the server optimises each one's graph on first use."""
    path = saved_model / "assets.extra" / "tf_serving_warmup_requests"
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for name, signature in signatures.items():
            entry = prediction_log_pb2.PredictionLog()
            request = entry.predict_log.request
            request.model_spec.signature_name = name
            request.inputs[signature.spec.name].CopyFrom(tf.make_tensor_proto(examples[name]))
            writer.write(entry.SerializeToString())

"""The entry points of an exported classifier."""

import functools
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from keras_advrobust.attacks import Classifier
from keras_advrobust.classification.data.preprocessing import SIXTEEN_BIT_REFUSAL, Preprocessing
from keras_advrobust.interfaces import Signature
from keras_advrobust.reading.images import why_refused
from keras_advrobust.reading.request_images import even_if_empty, read_each


def classifier_signatures(
    network: keras.Model, class_names: Sequence[str], preprocessing: Preprocessing
) -> dict[str, Signature]:
    image = tf.TensorSpec([*preprocessing.size, 3])
    # One graph serves every signature. As in prediction, a final softmax is not applied twice.
    logits_of = tf.function(
        Classifier(network).logits, [tf.TensorSpec([None, *image.shape])], autograph=False
    )
    compared = ["probabilities", "logits"]

    def classify(images: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = logits_of(images)
        names = tf.gather(list(class_names), tf.argmax(logits, -1))
        return {"probabilities": tf.nn.softmax(logits), "class_name": names, "logits": logits}

    def from_bytes(encoded: tf.Tensor) -> dict[str, tf.Tensor]:
        explain = functools.partial(why_refused, sixteen_bit_refusal=SIXTEEN_BIT_REFUSAL)
        images, errors = read_each(encoded, preprocessing.from_bytes, explain)
        answers, is_read = classify(images), errors == ""
        # Not NaN, which a strict JSON parser would refuse along with the good rows.
        return {
            "probabilities": tf.where(is_read[:, None], answers["probabilities"], -1.0),
            "class_name": tf.where(is_read, answers["class_name"], ""),
            "logits": tf.where(is_read[:, None], answers["logits"], 0.0),
            "error": errors,
        }

    def classifying(prepare: Callable[[tf.Tensor], tf.Tensor], spec: tf.TensorSpec) -> Signature:
        def serve(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            return classify(tf.map_fn(prepare, inputs, fn_output_signature=image))

        return Signature(even_if_empty(serve, spec), spec, compared)

    encoded = tf.TensorSpec([None], tf.string, "image_bytes")
    pixels = tf.TensorSpec([None] * 4, tf.uint8, "pixels")
    hounsfield = tf.TensorSpec([None] * 3, tf.float32, "hounsfield")
    return {
        "serving_default": Signature(even_if_empty(from_bytes, encoded), encoded, compared),
        "pixels": classifying(preprocessing.from_pixels, pixels),
        "hounsfield": classifying(preprocessing.from_hounsfield, hounsfield),
    }

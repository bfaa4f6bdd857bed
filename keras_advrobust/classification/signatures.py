"""The entry points of an exported classifier."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from keras_advrobust.attacks import Classifier
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.interfaces import Signature


def classifier_signatures(
    network: keras.Model, class_names: Sequence[str], preprocessing: Preprocessing
) -> dict[str, Signature]:
    image = tf.TensorSpec([*preprocessing.size, 3])
    # One graph serves every signature. As in prediction, a final softmax is not applied twice.
    logits_of = tf.function(
        Classifier(network).logits, [tf.TensorSpec([None, *image.shape])], autograph=False
    )

    def classifying(prepare: Callable[[tf.Tensor], tf.Tensor], spec: tf.TensorSpec) -> Signature:
        def serve(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            logits = logits_of(tf.map_fn(prepare, inputs, fn_output_signature=image))
            names = tf.gather(list(class_names), tf.argmax(logits, -1))
            return {"probabilities": tf.nn.softmax(logits), "class_name": names, "logits": logits}

        return Signature(serve, spec, ["probabilities", "logits"])

    encoded = tf.TensorSpec([None], tf.string, "image_bytes")
    pixels = tf.TensorSpec([None] * 4, tf.uint8, "pixels")
    hounsfield = tf.TensorSpec([None] * 3, tf.float32, "hounsfield")
    return {
        "serving_default": classifying(preprocessing.from_bytes, encoded),
        "pixels": classifying(preprocessing.from_pixels, pixels),
        "hounsfield": classifying(preprocessing.from_hounsfield, hounsfield),
    }

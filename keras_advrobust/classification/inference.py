"""From pixels to probabilities: the steps that prediction, the export and evaluation share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy.special import softmax

from keras_advrobust.attacks import ATTACKS, Attack, Classifier
from keras_advrobust.attacks.classifier import trace_for_any_batch
from keras_advrobust.classification.data.preprocessing import SIXTEEN_BIT_ERROR, Preprocessing
from keras_advrobust.classification.drawing import saliency
from keras_advrobust.evaluation.batching import images_per_batch
from keras_advrobust.interfaces import Signature
from keras_advrobust.io.images import explain_rejection, read_batch
from keras_advrobust.prediction.signatures import IMAGE_BYTES, make_signature

_MAX_BATCH = 64
_MAX_PIXELS = 64 * 224**2


class Inference:
    """A network with its attacks and saliency. Each graph is traced only once."""

    def __init__(self, network: keras.Model | Classifier, image_size: Sequence[int]) -> None:
        self.classifier = Classifier.wrap(network)
        self.batch_size = batch_size(image_size)
        self.traced_saliency = trace_for_any_batch(functools.partial(saliency, self.classifier))
        self._attacks: dict[tuple, Attack] = {}

    def logits(self, images: np.ndarray) -> np.ndarray:
        """Maps float32 [N, H, W, 3] in [0, 1] to [N, classes]."""
        return self.classifier.predict(images, self.batch_size)

    def probabilities(self, images: np.ndarray) -> np.ndarray:
        return softmax(self.logits(images), -1)

    def attack(self, name: str, **settings: Any) -> Attack:
        """One of `ATTACKS`. A setting that is None, or that the attack lacks, is ignored."""
        known = {field.name for field in dataclasses.fields(ATTACKS[name])}
        given = {key: value for key, value in settings.items() if key in known and value}
        attack = ATTACKS[name](self.classifier, batch_size=self.batch_size, **given)
        return self._attacks.setdefault((name, *given.items()), attack)


def batch_size(image_size: Sequence[int]) -> int:
    return images_per_batch(image_size, _MAX_PIXELS, _MAX_BATCH)


def make_signatures(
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
        explain = functools.partial(explain_rejection, sixteen_bit_error=SIXTEEN_BIT_ERROR)
        images, errors = read_batch(encoded, preprocessing.from_bytes, explain)
        outputs, is_read = classify(images), errors == ""
        # Not NaN, which a strict JSON parser would refuse along with the good rows.
        return {
            "probabilities": tf.where(is_read[:, None], outputs["probabilities"], -1.0),
            "class_name": tf.where(is_read, outputs["class_name"], ""),
            "logits": tf.where(is_read[:, None], outputs["logits"], 0.0),
            "error": errors,
        }

    def classify_after(prepare: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], Any]:
        return lambda inputs: classify(tf.map_fn(prepare, inputs, fn_output_signature=image))

    pixels = tf.TensorSpec([None] * 4, tf.uint8, "pixels")
    hounsfield = tf.TensorSpec([None] * 3, tf.float32, "hounsfield")
    from_hounsfield = classify_after(preprocessing.from_hounsfield)
    return {
        "serving_default": make_signature(from_bytes, IMAGE_BYTES, compared),
        "pixels": make_signature(classify_after(preprocessing.from_pixels), pixels, compared),
        "hounsfield": make_signature(from_hounsfield, hounsfield, compared, (-1000, 1000)),
    }

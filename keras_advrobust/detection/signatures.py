"""The entry points of an exported detector."""

import tensorflow as tf

from keras_advrobust.detection.inference import Inference, Prepared
from keras_advrobust.detection.postprocess import best_candidates
from keras_advrobust.interfaces import Signature
from keras_advrobust.reading.images import decode_image, why_refused
from keras_advrobust.reading.request_images import even_if_empty, read_each


def detector_signatures(
    inference: Inference, classes: dict[int, str], score_threshold: float
) -> dict[str, Signature]:
    canvases = tf.TensorSpec([None, *inference.image_size, 3], name="canvases")
    # One graph of the network serves every signature.
    network = tf.function(inference.outputs, [canvases], autograph=False)
    pair = tf.TensorSpec([2])
    prepared = {"canvas": tf.TensorSpec(canvases.shape[1:]), "scale": pair, "size": pair}

    def detect(batch: Prepared, is_read: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = network(batch["canvas"])
        candidates = best_candidates(outputs, inference.anchors, inference.max_detections)
        found = inference.finish(candidates, batch["scale"], batch["size"], score_threshold)
        kept = (found["scores"] >= score_threshold) & (found["scores"] > 0) & is_read[:, None]
        ids = tf.gather(tf.constant(list(classes), tf.int64), found["classes"])
        names = tf.gather(list(classes.values()), found["classes"])
        return {
            "detection_boxes": tf.where(kept[..., None], found["boxes"], 0.0),
            "detection_scores": tf.where(kept, found["scores"], 0.0),
            "detection_classes": tf.where(kept, ids, -1),
            "detection_class_names": tf.where(kept, names, ""),
            # A bad image must not pass for one with nothing in it.
            "num_detections": tf.where(is_read, tf.math.count_nonzero(kept, 1, dtype=tf.int32), -1),
        }

    def from_bytes(encoded: tf.Tensor) -> dict[str, tf.Tensor]:
        batch, errors = read_each(
            encoded, lambda item: inference.prepare(decode_image(item)), why_refused
        )
        return detect(batch, errors == "") | {"error": errors}

    def from_pixels(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        batch = tf.map_fn(inference.prepare, pixels, fn_output_signature=prepared)
        return detect(batch, tf.ones(tf.shape(pixels)[:1], tf.bool))

    encoded = tf.TensorSpec([None], tf.string, "image_bytes")
    pixels = tf.TensorSpec([None, None, None, 3], tf.uint8, "pixels")
    compared = ["detection_scores"]  # boxes whose scores all but tie may change places
    return {
        "serving_default": Signature(even_if_empty(from_bytes, encoded), encoded, compared),
        "pixels": Signature(even_if_empty(from_pixels, pixels), pixels, compared),
        "raw": Signature(even_if_empty(network, canvases), canvases, ["class_logits", "box_codes"]),
    }

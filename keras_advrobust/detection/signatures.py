"""The entry points of an exported detector."""

from collections.abc import Callable

import tensorflow as tf

from keras_advrobust.detection.inference import Inference
from keras_advrobust.detection.postprocess import best_candidates
from keras_advrobust.interfaces import Signature
from keras_advrobust.reading.images import decode_image


def detector_signatures(
    inference: Inference, classes: dict[int, str], score_threshold: float
) -> dict[str, Signature]:
    canvases = tf.TensorSpec([None, *inference.image_size, 3], name="canvases")
    # One graph of the network serves every signature.
    network = tf.function(inference.outputs, [canvases], autograph=False)
    pair = tf.TensorSpec([2])
    prepared = {"canvas": tf.TensorSpec(canvases.shape[1:]), "scale": pair, "size": pair}

    def detecting(to_pixels: Callable[[tf.Tensor], tf.Tensor], spec: tf.TensorSpec) -> Signature:
        def serve(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            batch = tf.map_fn(
                lambda item: inference.prepare(to_pixels(item)),
                inputs,
                fn_output_signature=prepared,
            )
            candidates = best_candidates(network(batch["canvas"]), inference.anchors)
            found = inference.finish(candidates, batch["scale"], batch["size"], score_threshold)
            kept = (found["scores"] >= score_threshold) & (found["scores"] > 0)
            ids = tf.gather(tf.constant(list(classes), tf.int64), found["classes"])
            names = tf.gather(list(classes.values()), found["classes"])
            return {
                "detection_boxes": tf.where(kept[..., None], found["boxes"], 0.0),
                "detection_scores": tf.where(kept, found["scores"], 0.0),
                "detection_classes": tf.where(kept, ids, -1),
                "detection_class_names": tf.where(kept, names, ""),
                "num_detections": tf.math.count_nonzero(kept, 1, dtype=tf.int32),
            }

        # Boxes whose scores all but tie may change places.
        return Signature(serve, spec, ["detection_scores"])

    return {
        "serving_default": detecting(decode_image, tf.TensorSpec([None], tf.string, "image_bytes")),
        "pixels": detecting(tf.identity, tf.TensorSpec([None, None, None, 3], tf.uint8, "pixels")),
        "raw": Signature(lambda batch: network(batch), canvases, ["class_logits", "box_codes"]),
    }

"""Det-AdvProp for a KerasCV RetinaNet. Needs the `keras-cv` extra."""

from typing import Any

import keras
import keras_cv
import tensorflow as tf

from keras_advrobust.detection.anchors import Targets
from keras_advrobust.detection.methods.det_advprop import DetAdvProp
from keras_advrobust.detection.methods.losses import DetectionLoss
from keras_advrobust.detection.models.network import Outputs
from keras_advrobust.errors import UserError
from keras_advrobust.step import Logs

_IGNORED = -2  # the class of an anchor that is neither an object nor background


class KerasCVDetAdvProp(DetAdvProp):
    """Trains a RetinaNet in place, on the batches that its own `fit` takes.

    Those are (images, bounding_boxes) or a dict of the two. The boxes are in the model's
    `bounding_box_format`, ragged or padded with -1.

    Args:
        retinanet: The model, after `convert_to_split`. If it is compiled, its losses are used.
        value_range: The lowest and highest pixel value. None takes (0, 255) if the backbone
            has `include_rescaling`.
        **options: The arguments of `DetAdvProp`.
    """

    def __init__(
        self,
        retinanet: keras_cv.models.RetinaNet,
        value_range: tuple[float, float] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(retinanet, keras_cv.models.RetinaNet):
            raise UserError(
                f"KerasCVDetAdvProp takes a RetinaNet, not a {type(retinanet).__name__}. "
                "Give DetAdvProp any other detector, with its per-image losses."
            )
        if value_range is None and not getattr(retinanet.backbone, "include_rescaling", False):
            raise UserError(
                "The backbone does not rescale its input, so the attack cannot tell the pixels' "
                "range. Pass it, for example as `value_range=(0, 1)`."
            )
        network = _UnitRangeNetwork(retinanet, *(value_range or (0, 255)))
        super().__init__(network, detection_loss=_RetinaNetLoss(retinanet), **options)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        images = inputs["images"] if isinstance(inputs, dict) else inputs
        return self.network.retinanet({"images": images}, training=training)

    def train_step(self, data: Any) -> Logs:
        return super().train_step(self.encode(data))

    def test_step(self, data: Any) -> Logs:
        return super().test_step(self.encode(data))

    def encode(self, data: Any) -> tuple[tf.Tensor, Targets]:
        """Converts a batch for `DetAdvProp`. The boxes are matched once for all passes."""
        images, boxes = (data["images"], data["bounding_boxes"]) if isinstance(data, dict) else data
        if isinstance(images, tf.RaggedTensor):
            raise UserError("The images are ragged. Resize them to one size first.")
        retinanet = self.network.retinanet
        images = tf.cast(images, tf.float32)
        boxes = keras_cv.bounding_box.to_dense(boxes)
        boxes = keras_cv.bounding_box.convert_format(
            {key: _with_padding_row(boxes[key]) for key in ("boxes", "classes")},
            source=retinanet.bounding_box_format,
            target=retinanet.label_encoder.bounding_box_format,
            images=images,
        )
        deltas, classes = retinanet.label_encoder(images, boxes)
        classes = tf.cast(classes, tf.int32)
        deltas = tf.where(classes[..., None] >= 0, tf.cast(deltas, tf.float32), 0.0)
        return self.network.to_unit_range(images), {"classes": classes, "boxes": deltas}


class _UnitRangeNetwork(keras.Model):
    """Makes the RetinaNet take images in [0, 1], as attacks need, and return `Outputs`."""

    def __init__(self, retinanet: keras.Model, low: float, high: float) -> None:
        super().__init__(name=retinanet.name, autocast=False)
        self.retinanet = retinanet
        self.low, self.span = low, high - low
        self.built = True

    def to_unit_range(self, images: tf.Tensor) -> tf.Tensor:
        return (images - self.low) / self.span

    def call(self, images: tf.Tensor, training: bool | None = None) -> Outputs:
        outputs = self.retinanet({"images": images * self.span + self.low}, training=training)
        return {
            "class_logits": tf.cast(outputs["classification"], tf.float32),
            "box_codes": tf.cast(outputs["box"], tf.float32),
        }


class _RetinaNetLoss(DetectionLoss):
    """The terms of the RetinaNet's `compute_loss`, summed for each image."""

    def __init__(self, retinanet: keras.Model) -> None:
        losses = keras_cv.losses.FocalLoss(from_logits=True), keras_cv.losses.SmoothL1Loss()
        if retinanet.compiled:
            losses = retinanet.classification_loss, retinanet.box_loss
        # A Loss's `call` gives a value for each anchor, before any reduction.
        self._class_loss, self._box_loss = (getattr(loss, "call", loss) for loss in losses)

    def __call__(self, outputs: Outputs, targets: Targets) -> tuple[tf.Tensor, tf.Tensor]:
        logits, classes = outputs["class_logits"], targets["classes"]
        class_loss = self._class_loss(tf.one_hot(classes, logits.shape[-1]), logits)
        box_loss = self._box_loss(targets["boxes"], outputs["box_codes"])
        return (
            tf.reduce_sum(tf.where(classes != _IGNORED, class_loss, 0.0), 1),
            tf.reduce_sum(tf.where(classes >= 0, box_loss, 0.0), 1),
        )

    def count_positives(self, targets: Targets) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(targets["classes"] >= 0, tf.float32))


def _with_padding_row(values: tf.Tensor) -> tf.Tensor:
    """Adds a row of -1, because the label encoder fails on a batch with no rows."""
    padding = [[0, int(axis == 1)] for axis in range(len(values.shape))]
    return tf.pad(tf.cast(values, tf.float32), padding, constant_values=-1)

"""EfficientDet D0 to D7."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.backbones.efficientnet import EfficientNet
from keras_advrobust.detection.anchors import OCTAVES, anchor_boxes
from keras_advrobust.detection.bifpn import LEVELS, BiFPN
from keras_advrobust.detection.heads import Head
from keras_advrobust.detection.losses import Outputs
from keras_advrobust.errors import UserError


@dataclasses.dataclass(frozen=True)
class Variant:
    image_size: int
    backbone_width: float
    backbone_depth: float
    channels: int
    cells: int
    head_depth: int
    drop_connect: float = 0.2
    weighted_fusion: bool = True
    anchor_scale: float = 4.0


VARIANTS = {
    "tiny": Variant(128, 0.25, 0.25, 32, 1, 1, drop_connect=0.0),  # for the demo and tests
    "d0": Variant(512, 1.0, 1.0, 64, 3, 3, drop_connect=0.0),
    "d1": Variant(640, 1.0, 1.1, 88, 4, 3),
    "d2": Variant(768, 1.1, 1.2, 112, 5, 3),
    "d3": Variant(896, 1.2, 1.4, 160, 6, 4),
    "d4": Variant(1024, 1.4, 1.8, 224, 7, 4),
    "d5": Variant(1280, 1.6, 2.2, 288, 7, 4),
    "d6": Variant(1280, 1.8, 2.6, 384, 8, 5, weighted_fusion=False),
    "d7": Variant(1536, 1.8, 2.6, 384, 8, 5, weighted_fusion=False, anchor_scale=5.0),
}


@dataclasses.dataclass(frozen=True)
class Normalization:
    """How weights expect RGB in [0, 1] to be scaled, and what they expect as padding."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    padding: tuple[float, float, float]


_IMAGENET_MEAN = (0.485, 0.456, 0.406)
NORMALIZATIONS = {
    "imagenet": Normalization(_IMAGENET_MEAN, (0.229, 0.224, 0.225), padding=_IMAGENET_MEAN),
    "advprop": Normalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5), padding=(0.0, 0.0, 0.0)),
}

_PRIOR_LOGIT = -math.log(99)  # every class starts at a probability of 1%


@keras.saving.register_keras_serializable("keras_advrobust")
class EfficientDet(keras.Model):
    """Maps float32 RGB images [B, H, W, 3] in [0, 1], of any size, to `Outputs`.

    Args:
        num_classes: There is no background class.
        variant: "d0" to "d7", or "tiny".
        normalization: "imagenet" for mean and deviation, "advprop" for [-1, 1].
        pytorch_style: See `EfficientNet`.
        anchor_scale: The smallest anchor's side in strides. None takes the variant's.
        anchor_ratios: The anchors' widths over their heights.
    """

    def __init__(
        self,
        num_classes: int,
        variant: str = "d0",
        normalization: str = "imagenet",
        pytorch_style: bool = False,
        anchor_scale: float | None = None,
        anchor_ratios: Sequence[float] = (1.0, 2.0, 0.5),
        name: str = "efficientdet",
    ) -> None:
        super().__init__(name=name, autocast=False)
        for value, choices in (variant, VARIANTS), (normalization, NORMALIZATIONS):
            if value not in choices:
                raise UserError(f"'{value}' is not one of {', '.join(choices)}.")
        shape = VARIANTS[variant]
        self.num_classes = num_classes
        self.variant = variant
        self.normalization = normalization
        self.pytorch_style = pytorch_style
        self.anchor_scale = anchor_scale or shape.anchor_scale
        self.anchor_ratios = tuple(anchor_ratios)

        self.backbone = EfficientNet(
            shape.backbone_width, shape.backbone_depth, shape.drop_connect, pytorch_style
        )
        self.pyramid = BiFPN(
            self.backbone.feature_channels, shape.channels, shape.cells, shape.weighted_fusion
        )
        head = shape.channels, shape.head_depth, OCTAVES * len(self.anchor_ratios)
        self.class_head = Head(*head, num_classes, bias=_PRIOR_LOGIT, name="class_head")
        self.box_head = Head(*head, 4, bias=0.0, name="box_head")
        self.built = True

    @property
    def padding_color(self) -> tuple[float, float, float]:
        """The RGB value in [0, 1] that should fill the canvas around an image."""
        return NORMALIZATIONS[self.normalization].padding

    def anchors(self, image_size: tuple[int, int]) -> np.ndarray:
        """Float32 [anchors, 4], (ymin, xmin, ymax, xmax) in pixels, in the outputs' order."""
        return anchor_boxes(image_size, LEVELS, self.anchor_scale, self.anchor_ratios)

    def call(self, images: tf.Tensor, training: bool | None = None) -> Outputs:
        if not images.dtype.is_floating:
            raise UserError(f"Images must be floats in [0, 1], not {images.dtype.name}: / 255.")
        images = tf.cast(images, tf.float32)
        normalization = NORMALIZATIONS[self.normalization]
        features = self.backbone(
            (images - normalization.mean) / normalization.std, training=training
        )
        features = self.pyramid(features, training=training)
        return {
            "class_logits": tf.cast(self.class_head(features, training=training), tf.float32),
            "box_codes": tf.cast(self.box_head(features, training=training), tf.float32),
        }

    def get_config(self) -> dict[str, Any]:
        return {
            "num_classes": self.num_classes,
            "variant": self.variant,
            "normalization": self.normalization,
            "pytorch_style": self.pytorch_style,
            "anchor_scale": self.anchor_scale,
            "anchor_ratios": list(self.anchor_ratios),
            "name": self.name,
        }

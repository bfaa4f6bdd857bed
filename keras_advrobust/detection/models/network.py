"""The base class of EfficientDet and RetinaNet: input, anchors, outputs and configuration."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.backbones.normalization import NORMALIZATIONS, normalize, standardize
from keras_advrobust.backbones.timm_checkpoint import TimmCheckpoint
from keras_advrobust.detection.anchors import OCTAVES, anchor_boxes
from keras_advrobust.detection.models.fpn import LEVELS
from keras_advrobust.detection.models.heads import Head
from keras_advrobust.errors import UserError
from keras_advrobust.layers.conv import Conv
from keras_advrobust.utils.private_api import all_layers

_PRIOR_LOGIT = -math.log(99)  # every class starts at a probability of 1%
_IDENTITY_NOISE = 0.3  # the norm of the random part of a near-identity kernel
_OUTPUT_SCALE = 0.05  # shrinks the heads' last kernels in `start_near_identity`

Outputs = dict[str, tf.Tensor]
"""`class_logits`: float32 [B, anchors, classes]. `box_codes`: box deltas, [B, anchors, 4]."""


class DetectionNetwork(keras.Model):
    """Maps float32 RGB images [B, H, W, 3] in [0, 1], of any size, to `Outputs`.

    A subclass lists its `variants`, makes its `backbone` and `pyramid`, and calls `add_heads`. It
    takes the arguments of `EfficientDet`.
    """

    variants: ClassVar[Mapping[str, Any]]

    def __init__(
        self,
        num_classes: int,
        variant: str,
        normalization: str,
        pytorch_style: bool,
        anchor_scale: float | None,
        anchor_ratios: Sequence[float],
        name: str,
        antialias: bool = False,
        standardize: bool = False,
    ) -> None:
        super().__init__(name=name, autocast=False)
        for value, choices in (variant, self.variants), (normalization, NORMALIZATIONS):
            if value not in choices:
                raise UserError(f"'{value}' is not one of {', '.join(choices)}.")
        self.num_classes = num_classes
        self.variant = variant
        self.normalization = normalization
        self.pytorch_style = pytorch_style
        self.anchor_scale = anchor_scale or self.variants[variant].anchor_scale
        self.anchor_ratios = tuple(anchor_ratios)
        self.antialias = antialias
        self.standardize = standardize

    def add_heads(self, head_class: type[Head], channels: int, depth: int) -> None:
        shape = channels, depth, OCTAVES * len(self.anchor_ratios)
        self.class_head = head_class(*shape, self.num_classes, _PRIOR_LOGIT, "class_head")
        self.box_head = head_class(*shape, 4, 0.0, "box_head")
        self.built = True

    def load_backbone(self, checkpoint: TimmCheckpoint) -> None:
        """Loads ImageNet weights into a backbone that defines `timm_weights`."""
        if not hasattr(self.backbone, "timm_weights"):
            raise UserError(
                f"{type(self).__name__} cannot load timm's weights. Set `backbone_weights=None`."
            )
        checkpoint.assign(self.backbone.timm_weights(checkpoint))

    def start_near_identity(self) -> None:
        """Makes the untrained pyramid and heads pass the backbone's features on almost unchanged.

        Random kernels, some twenty deep, would scramble them for the first hundreds of steps.
        """
        projections = self.class_head.projection, self.box_head.projection
        parts = self.pyramid, self.class_head, self.box_head
        for conv in (x for part in parts for x in all_layers(part) if isinstance(x, Conv)):
            kernel = conv.kernel.numpy()
            size, _, inputs, outputs = kernel.shape
            if conv in projections:
                kernel *= _OUTPUT_SCALE
            elif conv.depthwise or inputs == outputs:
                fan_in = size**2 * (1 if conv.depthwise else inputs)
                kernel *= _IDENTITY_NOISE / (kernel.std() * math.sqrt(fan_in))
                kernel[size // 2, size // 2] += 1 if conv.depthwise else np.eye(inputs)
            conv.kernel.assign(kernel)

    @property
    def padding_color(self) -> tuple[float, float, float]:
        """The RGB value in [0, 1] that should fill the canvas around an image."""
        return NORMALIZATIONS[self.normalization].padding

    def anchors(self, image_size: tuple[int, int]) -> np.ndarray:
        """Float32 [anchors, 4], (ymin, xmin, ymax, xmax) in pixels, in the outputs' order."""
        return anchor_boxes(image_size, LEVELS, self.anchor_scale, self.anchor_ratios)

    def call(self, images: tf.Tensor, training: bool | None = None) -> Outputs:
        if not images.dtype.is_floating:
            raise UserError(f"Give floats in [0, 1], not {images.dtype.name}: divide by 255.")
        images = tf.cast(images, tf.float32)
        scaling = NORMALIZATIONS[self.normalization]
        if self.standardize:
            images = standardize(images, scaling)
        else:
            images = normalize(images, scaling.mean, scaling.std)
        features = self.backbone(images, training=training)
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
        } | {option: True for option in ("antialias", "standardize") if getattr(self, option)}

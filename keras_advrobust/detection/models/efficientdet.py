"""EfficientDet D0 to D7."""

import dataclasses
from collections.abc import Sequence

import keras

from keras_advrobust.backbones.efficientnet import EfficientNet
from keras_advrobust.detection.anchors import RATIOS
from keras_advrobust.detection.models.bifpn import BiFPN
from keras_advrobust.detection.models.heads import SeparableHead
from keras_advrobust.detection.models.network import DetectionNetwork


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


@keras.saving.register_keras_serializable("keras_advrobust")
class EfficientDet(DetectionNetwork):
    """EfficientDet: an EfficientNet backbone, a BiFPN and heads of separable convolutions.

    Args:
        num_classes: The number of object classes. There is no background class.
        variant: The model size: "d0" to "d7", or "tiny".
        normalization: "imagenet" for ImageNet's mean and standard deviation, "advprop" for [-1, 1].
        pytorch_style: Use the padding and BatchNorm epsilon of backbones trained in PyTorch.
        anchor_scale: The smallest anchor's side, in strides. None takes the variant's.
        anchor_ratios: The anchors' aspect ratios, as width / height.
        name: The Keras model's name.
        antialias: Shrink input images with a low-pass filter, which averages noise away.
        standardize: Normalise each image by its own mean and standard deviation.
    """

    variants = VARIANTS

    def __init__(
        self,
        num_classes: int,
        variant: str = "d0",
        normalization: str = "imagenet",
        pytorch_style: bool = False,
        anchor_scale: float | None = None,
        anchor_ratios: Sequence[float] = RATIOS,
        name: str = "efficientdet",
        antialias: bool = False,
        standardize: bool = False,
    ) -> None:
        super().__init__(
            num_classes,
            variant,
            normalization,
            pytorch_style,
            anchor_scale,
            anchor_ratios,
            name,
            antialias,
            standardize,
        )
        config = VARIANTS[variant]
        self.backbone = EfficientNet(
            config.backbone_width, config.backbone_depth, config.drop_connect, pytorch_style
        )
        self.pyramid = BiFPN(
            self.backbone.feature_channels, config.channels, config.cells, config.weighted_fusion
        )
        self.add_heads(SeparableHead, config.channels, config.head_depth)

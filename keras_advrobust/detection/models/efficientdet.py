"""EfficientDet D0 to D7."""

import dataclasses
from collections.abc import Sequence

import keras

from keras_advrobust.backbones.efficientnet import EfficientNet, load_efficientnet
from keras_advrobust.backbones.timm_checkpoint import TimmCheckpoint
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
    """`variant` is "d0" to "d7", or "tiny". `DetectionNetwork` explains the other arguments."""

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
        shape = VARIANTS[variant]
        self.backbone = EfficientNet(
            shape.backbone_width, shape.backbone_depth, shape.drop_connect, pytorch_style
        )
        self.pyramid = BiFPN(
            self.backbone.feature_channels, shape.channels, shape.cells, shape.weighted_fusion
        )
        self.add_heads(SeparableHead, shape.channels, shape.head_depth)

    def load_backbone(self, checkpoint: TimmCheckpoint) -> None:
        load_efficientnet(self.backbone, checkpoint)

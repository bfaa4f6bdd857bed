"""RetinaNet on a ResNet, as in Google's reference implementation."""

import dataclasses
from collections.abc import Sequence

import keras

from keras_advrobust.backbones.resnet import ResNet, load_resnet
from keras_advrobust.backbones.timm_checkpoint import TimmCheckpoint
from keras_advrobust.detection.anchors import RATIOS
from keras_advrobust.detection.models.fpn import FPN
from keras_advrobust.detection.models.heads import DenseHead
from keras_advrobust.detection.models.network import DetectionNetwork


@dataclasses.dataclass(frozen=True)
class Variant:
    stage_lengths: tuple[int, int, int, int]
    backbone_width: int = 64
    channels: int = 256
    head_depth: int = 4
    anchor_scale: float = 4.0


VARIANTS = {
    "tiny": Variant((1, 1, 1, 1), 8, 32, 1),  # for tests
    "r50": Variant((3, 4, 6, 3)),
}


@keras.saving.register_keras_serializable("keras_advrobust")
class RetinaNet(DetectionNetwork):
    """`variant` is "r50" or "tiny". `DetectionNetwork` explains the other arguments."""

    variants = VARIANTS

    def __init__(
        self,
        num_classes: int,
        variant: str = "r50",
        normalization: str = "imagenet",
        pytorch_style: bool = False,
        anchor_scale: float | None = None,
        anchor_ratios: Sequence[float] = RATIOS,
        name: str = "retinanet",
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
        self.backbone = ResNet(shape.stage_lengths, shape.backbone_width, pytorch_style)
        self.pyramid = FPN(self.backbone.feature_channels, shape.channels)
        self.add_heads(DenseHead, shape.channels, shape.head_depth)

    def load_backbone(self, checkpoint: TimmCheckpoint) -> None:
        load_resnet(self.backbone, checkpoint)

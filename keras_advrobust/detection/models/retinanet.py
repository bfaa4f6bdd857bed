"""RetinaNet on a ResNet, as in Google's reference implementation."""

import dataclasses
from collections.abc import Sequence

import keras

from keras_advrobust.backbones.resnet import ResNet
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
    """RetinaNet: a ResNet backbone, an FPN and heads of 3×3 convolutions.

    Args:
        num_classes: The number of object classes. There is no background class.
        variant: The model size: "r50" or "tiny".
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
        config = VARIANTS[variant]
        self.backbone = ResNet(config.stage_lengths, config.backbone_width, pytorch_style)
        self.pyramid = FPN(self.backbone.feature_channels, config.channels)
        self.add_heads(DenseHead, config.channels, config.head_depth)

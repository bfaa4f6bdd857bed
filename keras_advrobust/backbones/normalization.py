"""The input scalings that pretrained weights expect."""

import dataclasses

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class Normalization:
    """How weights expect RGB in [0, 1] to be scaled, and what they expect as padding."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    padding: tuple[float, float, float]


NORMALIZATIONS = {
    "imagenet": Normalization(IMAGENET_MEAN, IMAGENET_STD, padding=IMAGENET_MEAN),
    "advprop": Normalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5), padding=(0.0, 0.0, 0.0)),
}

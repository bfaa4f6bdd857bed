"""The common corruptions of ImageNet-C and COCO-C, at five severities."""

from keras_advrobust.corruptions.catalog import (
    NAMES,
    SEVERITIES,
    VALIDATION_NAMES,
    corrupt,
    require,
)

__all__ = ["NAMES", "SEVERITIES", "VALIDATION_NAMES", "corrupt", "require"]

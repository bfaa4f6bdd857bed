"""The 15 common corruptions of ImageNet-C and COCO-C, at five severities."""

from keras_advrobust.corruptions.catalog import NAMES, SEVERITIES, corrupt, require

__all__ = ["NAMES", "SEVERITIES", "corrupt", "require"]

"""Robust CT classification: CAP, the methods it is compared with, data and metrics."""

from typing import Any

from keras_advrobust.classification.data.augmentation import (
    APRS,
    FACT,
    AutoAugment,
    CutMix,
    CutOut,
    Mixup,
)
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.data.synthetic import generate_phantoms
from keras_advrobust.classification.methods.awp import AWP
from keras_advrobust.classification.methods.cap import CAP
from keras_advrobust.classification.methods.cross_entropy import (
    AdversarialTraining,
    AVmixup,
    CleanTraining,
    FastAdversarialTraining,
)
from keras_advrobust.classification.methods.curriculum import Curriculum
from keras_advrobust.classification.methods.hat import HAT
from keras_advrobust.classification.methods.mma import MMA
from keras_advrobust.classification.methods.trades import FAT, SCORE, TRADES
from keras_advrobust.classification.models.deit import DeiT
from keras_advrobust.classification.models.visformer import Visformer
from keras_advrobust.classification.predictor import SliceClassifier
from keras_advrobust.classification.task import ClassificationTask

_METHODS = FastAdversarialTraining, AdversarialTraining, TRADES, AVmixup, HAT, FAT, AWP, MMA, SCORE

# What gin can configure, each with the arguments that the code passes and a config must not set.
CONFIGURABLE: dict[Any, tuple[str, ...]] = {
    **{method: ("network", *method.run_arguments) for method in _METHODS},
    **dict.fromkeys([APRS, AutoAugment, CutMix, CutOut, FACT, Mixup], ()),
    CAP: ("network", "kernels", *CAP.run_arguments),
    ClassificationTask: (),
    Curriculum: (),
    DeiT: ("num_classes", "image_size", "mean", "std"),
    Preprocessing: (),
    Visformer: ("num_classes", "image_size", "mean", "std"),
    generate_phantoms: (),
}

__all__ = [
    "APRS",
    "AWP",
    "CAP",
    "FACT",
    "FAT",
    "HAT",
    "MMA",
    "SCORE",
    "TRADES",
    "AVmixup",
    "AdversarialTraining",
    "AutoAugment",
    "ClassificationTask",
    "CleanTraining",
    "Curriculum",
    "CutMix",
    "CutOut",
    "DeiT",
    "FastAdversarialTraining",
    "Mixup",
    "Preprocessing",
    "SliceClassifier",
    "Visformer",
]

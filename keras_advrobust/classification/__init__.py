"""Robust CT classification: CAP, the stages before it, data and metrics."""

from keras_advrobust.backbones.deit import DeiT
from keras_advrobust.backbones.visformer import Visformer
from keras_advrobust.classification.baselines import CleanTraining, FastAdversarialTraining
from keras_advrobust.classification.cap import CAP
from keras_advrobust.classification.curriculum import Curriculum
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.predictor import SliceClassifier
from keras_advrobust.classification.task import ClassificationTask

__all__ = [
    "CAP",
    "ClassificationTask",
    "CleanTraining",
    "Curriculum",
    "DeiT",
    "FastAdversarialTraining",
    "Preprocessing",
    "SliceClassifier",
    "Visformer",
]

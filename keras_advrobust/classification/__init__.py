"""Robust CT classification: CAP, the stages before it, data and metrics."""

from keras_advrobust.backbones.deit import DeiT
from keras_advrobust.backbones.visformer import Visformer
from keras_advrobust.classification.baselines import CleanTraining, FastAdversarialTraining
from keras_advrobust.classification.cap import CAP
from keras_advrobust.classification.curriculum import Curriculum
from keras_advrobust.classification.data.phantoms import generate_phantoms
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.predictor import SliceClassifier
from keras_advrobust.classification.task import ClassificationTask

# What a config can set up, each with the arguments that the code passes itself.
CONFIGURABLE = {
    CAP: ("network", "epsilon", "attack_ramp_steps", "noise_warmup_steps"),
    ClassificationTask: (),
    Curriculum: (),
    DeiT: ("num_classes", "image_size"),
    Preprocessing: (),
    Visformer: ("num_classes", "image_size"),
    generate_phantoms: (),
}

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

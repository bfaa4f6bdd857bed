"""Object detection: EfficientDet, RetinaNet and Det-AdvProp."""

from keras_advrobust.detection.anchors import assign_targets
from keras_advrobust.detection.data.datasets import open_for_training
from keras_advrobust.detection.data.pipeline import Augmentation, training_batches
from keras_advrobust.detection.data.synthetic import generate_shapes
from keras_advrobust.detection.methods.det_advprop import DetAdvProp
from keras_advrobust.detection.methods.losses import DetectionLoss, QualityLoss
from keras_advrobust.detection.methods.max_max_attack import MaxMaxAttack
from keras_advrobust.detection.models.efficientdet import EfficientDet
from keras_advrobust.detection.models.pretrained import from_imagenet
from keras_advrobust.detection.models.retinanet import RetinaNet
from keras_advrobust.detection.predictor import Detector
from keras_advrobust.detection.task import DetectionTask

# What gin can configure, each with the arguments that the code passes and a config must not set.
CONFIGURABLE = {
    Augmentation: (),
    DetAdvProp: ("network",),
    DetectionLoss: (),
    DetectionTask: (),
    EfficientDet: ("num_classes", "normalization", "pytorch_style"),
    MaxMaxAttack: (),
    QualityLoss: (),
    RetinaNet: ("num_classes", "normalization", "pytorch_style"),
    generate_shapes: (),
}

__all__ = [
    "Augmentation",
    "DetAdvProp",
    "DetectionLoss",
    "DetectionTask",
    "Detector",
    "EfficientDet",
    "MaxMaxAttack",
    "QualityLoss",
    "RetinaNet",
    "assign_targets",
    "from_imagenet",
    "open_for_training",
    "training_batches",
]

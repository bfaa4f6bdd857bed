"""Takes a step of either method on any strategy, and records its gradients."""

import dataclasses
from unittest import mock

import keras
import tensorflow as tf

from keras_advrobust.classification import CAP
from keras_advrobust.detection import DetAdvProp, EfficientDet, MaxMaxAttack
from keras_advrobust.detection.models.efficientdet import VARIANTS
from tests.classification.small_training import GradientRecorder, batch_for, small_visformer
from tests.detection.small_training import ToyDetector, make_toy_batch


def det_advprop(frozen_statistics=False, targeted=True, **attack):
    """Targeted, so that its random labels must follow the samples from replica to replica."""
    keras.utils.set_random_seed(1)
    network = ToyDetector(frozen_statistics=frozen_statistics)
    model = DetAdvProp(network, MaxMaxAttack(4, targeted, **attack), clip_norm=None)
    return model, make_toy_batch()


def cap(build=small_visformer, **settings):
    network = build()
    return CAP(network, gamma=0.01, attack_steps=2, inner_distance="ce", **settings), batch_for(
        network
    )


def detector_with_drop_connect():
    keras.utils.set_random_seed(1)
    variant = dataclasses.replace(VARIANTS["tiny"], backbone_depth=0.3, drop_connect=0.8)
    with mock.patch.dict(VARIANTS, tiny=variant):
        return EfficientDet(3, "tiny")


def take_step(make, strategy=None, rate=0.0, **execution):
    """Returns the model after one compiled step, and the step's logs."""
    strategy = strategy or tf.distribute.get_strategy()
    with strategy.scope():
        model, batch = make()
        model.compile(GradientRecorder(rate), **execution)
    shards = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(batch))
    step = tf.function(
        lambda shard: strategy.run(model.train_step, (shard,)),
        jit_compile=model.jit_compile,
        autograph=False,
    )
    logs = strategy.experimental_local_results(step(next(iter(shards))))[0]
    return model, {name: float(value) for name, value in logs.items()}


def gradients_of(model):
    return getattr(model.optimizer, "inner_optimizer", model.optimizer).gradients

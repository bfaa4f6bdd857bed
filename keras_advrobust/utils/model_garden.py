"""Imports the TensorFlow Model Garden's image operations lazily, since that takes seconds."""

from types import ModuleType

import tensorflow as tf


@tf.autograph.experimental.do_not_convert
def model_garden_augment() -> ModuleType:
    with tf.init_scope():  # tensors made on import must outlive the graph being traced
        from official.vision.ops import augment

    return augment

"""The Model Garden's image operations. Their import takes seconds, so it waits for first use."""

from types import ModuleType

import tensorflow as tf


@tf.autograph.experimental.do_not_convert
def garden_ops() -> ModuleType:
    with tf.init_scope():  # what the import makes must outlive the graph being traced
        from official.vision.ops import augment

    return augment

"""Small detectors and a batch for them."""

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.detection import DetAdvProp, EfficientDet, assign_targets
from keras_advrobust.layers import SplitBatchNormalization, rng

SIZE = (160, 160)
SEEDS = rng.sample_seeds(1, 2, tf.range(4))


def make_network():
    network = EfficientDet(3, "tiny")
    # At its first value the class loss is so flat that the box attack would always win.
    network.class_head.projection.bias.assign(tf.fill([27], -1.0))
    return network


def make_batch(anchors):
    """An image with many boxes, one with a single small box, an empty one, and one more."""
    grid = [[y, x, y + 36, x + 40] for y in range(0, 130, 40) for x in range(0, 130, 40)]
    labels = [grid, [[50, 60, 58, 70]], [], [[10, 20, 90, 120]]]
    targets = [
        assign_targets(anchors, np.reshape(boxes, (-1, 4)), np.arange(len(boxes)) % 3)
        for boxes in labels
    ]
    images = tf.clip_by_value(tf.random.uniform([4, *SIZE, 3], -0.05, 1.05), 0, 1)
    return images, tf.nest.map_structure(lambda *rows: tf.stack(rows), *targets)


class ToyDetector(keras.Model):
    """One BatchNorm and one anchor for each 32 pixels: quick to trace."""

    def __init__(self, **norm):
        super().__init__()
        self.layers_ = keras.Sequential(
            [
                keras.Input((*SIZE, 3)),
                keras.layers.AveragePooling2D(8),
                keras.layers.Conv2D(8, 4, 4),
                SplitBatchNormalization(**norm),
                keras.layers.Conv2D(7, 1, activation="tanh"),
                keras.layers.Reshape((25, 7)),
            ]
        )
        self.built = True

    def call(self, images, training=None):
        outputs = self.layers_(images, training=training)
        return {"class_logits": outputs[..., :3], "box_codes": outputs[..., 3:]}


def make_toy_batch():
    tf.random.set_seed(0)
    corners = 32.0 * np.indices((5, 5)).reshape(2, -1).T
    return make_batch(np.hstack([corners, corners + 32]).astype("float32"))


def toy_model(rate=0.1, execution=None, **options):
    keras.utils.set_random_seed(1)
    model = DetAdvProp(ToyDetector(), **options)
    model.compile(keras.optimizers.SGD(rate), **(execution or {}))
    return model

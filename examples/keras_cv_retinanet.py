"""Trains a KerasCV RetinaNet with Det-AdvProp, and saves it as a plain KerasCV model.

Needs `pip install '.[keras-cv]'`. The model is small and the data generated, so nothing is
downloaded; put your own in their place.
"""

import keras
import keras_cv
import numpy as np
import tensorflow as tf

from keras_advrobust.detection import MaxMaxAttack
from keras_advrobust.detection.keras_cv_adapter import KerasCVDetAdvProp
from keras_advrobust.layers import convert_to_plain, convert_to_split


def make_retinanet() -> keras_cv.models.RetinaNet:
    backbone = keras_cv.models.ResNetBackbone(
        stackwise_filters=[8, 16, 32, 64],
        stackwise_blocks=[1, 1, 1, 1],
        stackwise_strides=[1, 2, 2, 2],
        include_rescaling=True,
    )
    return keras_cv.models.RetinaNet(backbone, num_classes=2, bounding_box_format="xywh")


def make_batches(count: int = 16) -> tf.data.Dataset:
    """Red and green squares on noise, with pixels from 0 to 255 and ragged boxes."""
    random = np.random.default_rng(0)
    images = random.uniform(0, 100, (count, 64, 64, 3)).astype("float32")
    boxes, classes = [], []
    for image in images:
        x, y, side, label = random.integers([0, 0, 28, 0], [24, 24, 40, 2])
        image[y : y + side, x : x + side, label] = 255
        boxes.append([[x, y, side, side]])
        classes.append([label])
    labels = {
        "boxes": tf.ragged.constant(boxes, tf.float32, ragged_rank=1),
        "classes": tf.ragged.constant(classes, tf.float32),
    }
    return tf.data.Dataset.from_tensor_slices({"images": images, "bounding_boxes": labels}).batch(4)


def main() -> None:
    keras.utils.set_random_seed(0)
    retinanet = make_retinanet()

    convert_to_split(retinanet)
    model = KerasCVDetAdvProp(retinanet, attack=MaxMaxAttack(epsilon=1))
    model.compile(keras.optimizers.Adam(1e-4))
    model.fit(make_batches(), epochs=3, verbose=2)

    convert_to_plain(retinanet)
    retinanet.save("retinanet.keras")


if __name__ == "__main__":
    main()

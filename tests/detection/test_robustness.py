"""What the method is for: the plain network that it leaves resists an attack better."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.detection import DetAdvProp, DetectionLoss, MaxMaxAttack
from keras_advrobust.layers import SplitBatchNormalization

CELLS, SIDE, EPSILON = 4, 8, 8


def scenes(count, seed):
    """Small bright squares. Vanilla training has no reason to ignore the pixels around them."""
    random = np.random.default_rng(seed)
    is_object = random.random((count, CELLS, CELLS)) < 0.3
    squares = np.kron(is_object, np.pad(np.ones((2, 2)), 3))
    images = 0.3 * squares[..., None] + random.normal(0.4, 0.003, (*squares.shape, 3))
    classes = is_object.reshape(count, -1).astype("int32") - 1
    boxes = np.zeros((*classes.shape, 4), "float32")
    return images.astype("float32"), {"classes": classes, "boxes": boxes}


class CellDetector(keras.Model):
    def __init__(self):
        super().__init__()
        self.layers_ = keras.Sequential(
            [
                keras.Input((CELLS * SIDE, CELLS * SIDE, 3)),
                keras.layers.Conv2D(4, SIDE, SIDE),
                SplitBatchNormalization(),
                keras.layers.Conv2D(5, 1),
                keras.layers.Reshape((-1, 5)),
            ]
        )
        self.built = True

    def call(self, images, training=None):
        outputs = self.layers_(images, training=training)
        return {"class_logits": outputs[..., :1], "box_codes": outputs[..., 1:]}


def accuracies(**options):
    """Per-anchor accuracy, clean and under PGD-10, through the main BatchNorm branch."""
    keras.utils.set_random_seed(0)
    network = CellDetector()
    model = DetAdvProp(network, **options)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.03, 300)))
    batches = tf.data.Dataset.from_tensor_slices(scenes(480, seed=1)).batch(16, drop_remainder=True)
    model.fit(batches.repeat(), steps_per_epoch=300, shuffle=False, verbose=0)

    clean, targets = tf.nest.map_structure(tf.constant, scenes(100, seed=2))
    attacked, eps = clean, EPSILON / 255
    for _ in range(10):
        with tf.GradientTape() as tape:
            tape.watch(attacked)
            loss, _ = DetectionLoss()(network(attacked), targets)
        attacked += eps / 4 * tf.sign(tape.gradient(loss, attacked))
        attacked = tf.clip_by_value(attacked, clean - eps, clean + eps)
    predictions = (
        network(images)["class_logits"][..., 0].numpy() > 0 for images in (clean, attacked)
    )
    return [np.mean(found == (targets["classes"].numpy() == 0)) for found in predictions]


vanilla = functools.cache(functools.partial(accuracies, attack=None))


@pytest.mark.parametrize(("losses", "fraction"), [(("class", "box"), 1), (("total",), 0.5)])
def test_det_advprop_resists_an_attack_better_than_vanilla_training(losses, fraction):
    vanilla_clean, vanilla_attacked = vanilla()
    attack = MaxMaxAttack(EPSILON, losses=losses)
    clean, attacked = accuracies(attack=attack, adversarial_share=fraction)
    assert min(clean, vanilla_clean) > 0.9
    assert attacked > vanilla_attacked + 0.3

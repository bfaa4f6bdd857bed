"""Small networks, a batch, and ways to watch a training step."""

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.classification.models.deit import DeiT
from keras_advrobust.classification.models.visformer import Visformer


def small_deit():
    """Its weights are large, so that its attention matters as a trained network's does."""
    keras.utils.set_random_seed(0)
    network = DeiT(3, 8, width=8, depth=1, heads=2, patch_size=4)
    random = np.random.default_rng(0)
    for weight in network.weights:
        weight.assign_add(random.normal(0, 0.3, weight.shape))
    return network


def small_visformer():
    keras.utils.set_random_seed(0)
    network = Visformer(3, 32, width=8, depths=(1, 1, 0), heads=2, stem_width=2)
    network.head.kernel.assign(20 * network.head.kernel)
    return network


def attention_kernels(network):
    """Found by name, where CAP goes by the layers' types."""
    return [w for w in network.weights if w.path.endswith(("qkv/kernel", "attn/proj/kernel"))]


def batch_for(network):
    """Four images whose texture is faint enough for the filter to remove."""
    random = np.random.default_rng(1)
    brightness = random.uniform(0.1, 0.9, (4, 1, 1, 3))
    images = brightness + random.uniform(-0.1, 0.1, (4, *network.input_shape[1:]))
    return tf.constant(images, tf.float32), tf.constant([0, 1, 2, 1])


def samples_of(method, images, labels):
    """What a compiled `method` would make of the batch at its present step."""
    return method.unpack((images, labels))


class GradientRecorder(keras.optimizers.SGD):
    """Plain descent that keeps the last gradients, summed over the replicas."""

    def build(self, variables):
        super().build(variables)
        self.gradients = [self.add_variable_from_reference(variable) for variable in variables]

    def update_step(self, gradient, variable, learning_rate):
        self.assign(self.gradients[self._get_variable_index(variable)], gradient)
        super().update_step(gradient, variable, learning_rate)


def compiled_step(method, learning_rate=0.0, **execution):
    method.compile(optimizer=GradientRecorder(learning_rate), **execution)
    return tf.function(method.train_step, autograph=False)


def flat(tensors):
    return np.concatenate([np.ravel(tensor) for tensor in tensors])


def relative_error(found, expected):
    return np.linalg.norm(flat(found) - flat(expected)) / np.linalg.norm(flat(expected))

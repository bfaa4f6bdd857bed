"""Removes a training step's discontinuities, for tests that compare two ways of computing it.

Rounding can flip an attack's sign, a ReLU's side or a pool's winner. One flip moves the gradients
by more than those tests allow, and whether it happens depends on the processor.
"""

import contextlib
from unittest import mock

import tensorflow as tf

from keras_advrobust.attacks import signed_gradient
from keras_advrobust.attacks.signed_gradient import signed_step
from keras_advrobust.backbones import resnet
from keras_advrobust.classification.models import visformer
from keras_advrobust.detection.methods import max_max_attack
from keras_advrobust.detection.models import bifpn, fpn, heads


def smooth_step(current, gradient, step_size, images, radius):
    """The real step, shortened where the gradient is below its image's mean, whatever its scale."""
    size = tf.abs(gradient)
    relative = tf.math.divide_no_nan(size, tf.reduce_mean(size, [1, 2, 3], keepdims=True))
    return signed_step(current, gradient, step_size * tf.minimum(relative, 1), images, radius)


class Altered:
    """A module with some names replaced."""

    def __init__(self, module, **names):
        vars(self).update(names, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


@contextlib.contextmanager
def smooth_networks():
    """Leaves `tf.nn` itself alone: targets and losses use it too, some in traces that are kept."""
    pooling = Altered(tf.nn, max_pool2d=tf.nn.avg_pool2d)
    smooth_tf = Altered(tf, nn=Altered(pooling, relu=tf.nn.softplus))
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(bifpn, "tf", Altered(tf, nn=pooling)))
        for module in fpn, heads, resnet, visformer:
            stack.enter_context(mock.patch.object(module, "tf", smooth_tf))
        yield


@contextlib.contextmanager
def smooth_networks_and_attacks():
    with (
        smooth_networks(),
        mock.patch.object(signed_gradient, "signed_step", smooth_step),
        mock.patch.object(max_max_attack, "signed_step", smooth_step),
    ):
        yield

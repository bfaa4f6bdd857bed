"""Finds out how many classes a Keras classifier has, and whether it gives logits."""

from typing import NamedTuple

import keras
import tensorflow as tf

from keras_advrobust.attacks.classifier import Classifier
from keras_advrobust.backbones.attention_network import AttentionNetwork
from keras_advrobust.errors import UserError

_FREE_SIDE = 224  # stands in for a side that the network leaves open


class Outputs(NamedTuple):
    classes: int
    are_probabilities: bool


def class_scores(network: keras.Model, images: tf.Tensor, training: bool | None) -> tf.Tensor:
    """The network's one output, bare or in a list or dict, as float32 [B, classes]."""
    return tf.cast(tf.nest.flatten(network(images, training=training))[0], tf.float32)


def inspect_outputs(network: keras.Model) -> Outputs:
    if isinstance(network, AttentionNetwork):
        return Outputs(network.num_classes, False)
    blank = tf.zeros([1, *(side or _FREE_SIDE for side in _input_shape(network)[1:])])
    classifier = Classifier(network)
    tf.function(classifier.logits, autograph=False).get_concrete_function(blank)
    shape = class_scores(network, blank, training=False).shape
    if shape.rank != 2 or shape[1] < 2 or classifier.output_kind == "sigmoid":
        raise UserError(
            f"{network.name} does not choose among classes. Give it one logit for each class, "
            "of shape [batch, classes], with no activation or a softmax."
        )
    return Outputs(shape[1], classifier.output_kind != "logits")


def require_built(network: keras.Model) -> None:
    if not network.built:
        raise UserError(f"{network.name} is not built. Call it once on a batch of images first.")


def _input_shape(network: keras.Model) -> tuple[int | None, ...]:
    require_built(network)
    shape = getattr(network, "input_shape", None)
    shape = shape or (network.get_build_config() or {}).get("input_shape")
    if not shape or not isinstance(shape[-1], int):
        raise UserError(f"{network.name} must take one input, a batch of images [B, H, W, C].")
    return shape

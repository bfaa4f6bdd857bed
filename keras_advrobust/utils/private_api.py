"""Every use of TensorFlow's and Keras's private APIs. setup.py bounds their versions for these."""

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

optimization_barrier = xla.optimization_barrier


def is_in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it, at any depth."""
    return model._flatten_layers()

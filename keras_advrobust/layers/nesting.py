"""Finds layers inside layers."""

import keras


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it, at any depth."""
    return model._flatten_layers()  # Keras has no public walk

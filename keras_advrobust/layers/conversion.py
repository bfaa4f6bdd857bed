"""Converts the BatchNorm layers of an existing Keras model to split BatchNorm, and back.

Both directions change each layer's class in place, and keep its variables. A copy would have to be
rebuilt from the model's config, which a subclassed model may lack or may fill only in part.
"""

import keras
import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.layers.split_batch_norm import (
    SplitBatchNormalization,
    plain_norms,
    require_batch_norm,
    split_norms,
)
from keras_advrobust.utils.private_api import all_layers

_UNBUILT = "it is not built. Call the model on a batch first"


@keras.saving.register_keras_serializable("keras_advrobust")
class BatchNormalization(SplitBatchNormalization):
    """A converted layer. It has Keras's class name because saved weights are keyed by it."""


def convert_to_split(model: keras.Layer) -> None:
    """Turns every BatchNormalization in a built model into a split one, in place.

    Weights, settings and outputs stay as they are. If a layer cannot be converted, none is.
    """
    require_batch_norm(model)
    norms = plain_norms(model)
    for norm in norms:
        if reason := _why_not_convertible(norm):
            raise UserError(f"Cannot convert {norm.name} in {model.name}: {reason}.")
    for layer in all_layers(model):
        is_traced = isinstance(layer.call, tf.types.experimental.PolymorphicFunction)
        if is_traced and plain_norms(layer):
            raise UserError(
                f"Cannot convert {model.name}: the `call` of {layer.name} is a tf.function, whose "
                "trace would always use one branch. Remove the decorator; `fit` traces it anyway."
            )
    for norm in norms:
        norm.__class__ = BatchNormalization
        norm.frozen_statistics = False
        norm.reset_branches()


def convert_to_plain(model: keras.Layer) -> None:
    """Turns every split BatchNorm into Keras's own, in place, with the main branch's weights.

    The model then saves to a file that loads without this package.
    """
    for layer in all_layers(model):
        is_split = isinstance(layer, SplitBatchNormalization)
        if type(layer) in (SplitBatchNormalization, BatchNormalization):
            if not layer.built:
                raise UserError(f"Cannot convert {layer.name} in {model.name}: {_UNBUILT}.")
        elif is_split or type(layer).__module__.partition(".")[0] == "keras_advrobust":
            raise UserError(
                f"{type(layer).__name__} ({layer.name}) needs keras-advrobust, and has no plain "
                "form. Pass the model that you converted, or use the export command."
            )
    for norm in split_norms(model):
        del norm.branches, norm.frozen_statistics
        norm.__class__ = keras.layers.BatchNormalization


def _why_not_convertible(norm: keras.layers.BatchNormalization) -> str | None:
    if type(norm) is not keras.layers.BatchNormalization:
        return f"its class is {type(norm).__name__}. Use Keras's BatchNormalization itself"
    if not norm.built:
        return _UNBUILT
    if getattr(norm, "renorm", False):
        return "renormalisation is not supported. Set renorm=False"
    if norm.variable_dtype != "float32":
        return f"its weights are {norm.variable_dtype}. Use float32 or a mixed policy"
    return None

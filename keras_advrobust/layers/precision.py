"""Sets the mixed-precision policy of a built network. Its weights stay float32."""

import contextlib
from collections.abc import Iterator

import keras

from keras_advrobust.errors import UserError
from keras_advrobust.utils.private_api import all_layers

_POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}


def set_precision(network: keras.Layer, name: str) -> None:
    if name not in _POLICIES:
        raise UserError(f"`precision` must be one of {', '.join(_POLICIES)}, not {name!r}.")
    for layer in all_layers(network):
        layer.dtype_policy = _POLICIES[name]


@contextlib.contextmanager
def precision(network: keras.Layer, name: str) -> Iterator[None]:
    """Applies `set_precision` to whatever is traced or saved inside, and then undoes it."""
    before = {layer: layer.dtype_policy for layer in all_layers(network)}
    set_precision(network, name)
    try:
        yield
    finally:
        for layer, policy in before.items():
            layer.dtype_policy = policy


def uses_float16(network: keras.Layer) -> bool:
    return any(layer.compute_dtype == "float16" for layer in all_layers(network))

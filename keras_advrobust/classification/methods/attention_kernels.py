"""Finds the kernels that CAP's noise goes on."""

from collections.abc import Iterator, Sequence

import keras

from keras_advrobust.backbones.attention import SelfAttention
from keras_advrobust.classification.network_outputs import require_built
from keras_advrobust.errors import UserError
from keras_advrobust.layers.nesting import all_layers

Kernels = Sequence[keras.Variable | Sequence[keras.Variable]]


def kernel_groups(network: keras.Model, kernels: Kernels | None) -> list[list[keras.Variable]]:
    """The given kernels, or else the attention layers' trainable ones, in groups of one norm."""
    require_built(network)
    trainable = {id(weight) for weight in network.trainable_weights}
    if kernels is None:
        groups = [[k for k in group if id(k) in trainable] for group in _attention_groups(network)]
    else:
        groups = [list(each) if isinstance(each, Sequence) else [each] for each in kernels]
        given = [id(kernel) for group in groups for kernel in group]
        if not trainable.issuperset(given) or len(set(given)) < len(given):
            raise UserError(
                f"CAP's kernels must be among the trainable_weights of {network.name}, each once."
            )
    if not any(groups):
        raise UserError(
            f"{network.name} has no trainable MultiHeadAttention kernels to put CAP's noise on. "
            "List others as kernels=[...], or set use_noise=False."
        )
    return [group for group in groups if group]


def _attention_groups(network: keras.Model) -> Iterator[list[keras.Variable]]:
    for layer in all_layers(network):
        if isinstance(layer, SelfAttention):
            yield from ([kernel] for kernel in layer.kernels)
        elif isinstance(layer, keras.layers.MultiHeadAttention) and layer.built:
            # These three are one kernel in the paper's networks.
            yield [each.kernel for each in (layer.query_dense, layer.key_dense, layer.value_dense)]
            yield [layer.output_dense.kernel]

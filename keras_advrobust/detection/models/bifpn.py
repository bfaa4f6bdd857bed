"""EfficientDet's bidirectional feature pyramid."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_advrobust.detection.models.fpn import LEVELS, upsample
from keras_advrobust.layers import fused, recomputed
from keras_advrobust.layers.conv import Conv, ConvNorm

# In a BiFPN cell, the inputs P3 to P7 have ids 0 to 4, and the nodes take the next ids in order.
# Each node is (level, the ids that it fuses).
NODES = (
    (6, (3, 4)),
    (5, (2, 5)),
    (4, (1, 6)),
    (3, (0, 7)),
    (4, (1, 7, 8)),
    (5, (2, 6, 9)),
    (6, (3, 5, 10)),
    (7, (4, 11)),
)
_LEVEL_OF_ID = (*LEVELS, *(level for level, _ in NODES))


class BiFPN(keras.layers.Layer):
    """Maps the backbone's C3 to C5 to P3 to P7, each with `channels` channels."""

    def __init__(
        self, input_channels: Sequence[int], channels: int, cells: int, weighted: bool
    ) -> None:
        super().__init__(name="bifpn")
        with keras.name_scope(self.name):
            self.p6_projection = ConvNorm(input_channels[-1], channels, bias=0.0, name="p6")
            self.nodes: list[FusionNode] = []
            for cell in range(cells):
                widths = {} if cell else dict(enumerate(input_channels))
                for index, (_, sources) in enumerate(NODES):
                    source_channels = [widths.get(source, channels) for source in sources]
                    name = f"cell{cell}_node{index}"
                    self.nodes.append(FusionNode(source_channels, channels, weighted, name))
        self.built = True

    def call(self, features: list[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        p6 = _downsample(self.p6_projection(features[-1], training=training))
        features = [*features, p6, _downsample(p6)]
        for index, node in enumerate(self.nodes):
            level, sources = NODES[index % len(NODES)]
            offsets = tuple(_LEVEL_OF_ID[source] - level for source in sources)
            inputs = [features[source] for source in sources]
            features.append(recomputed(node, inputs, level_offsets=offsets, training=training))
            if len(features) == len(_LEVEL_OF_ID):
                features = features[-len(LEVELS) :]
        return features


class FusionNode(keras.layers.Layer):
    """Resizes its inputs to the first one's level, fuses them, and convolves the result."""

    def __init__(
        self, input_channels: Sequence[int], channels: int, weighted: bool, name: str
    ) -> None:
        super().__init__(name=name)
        with keras.name_scope(name):
            # Only a node's first input can come straight from the backbone.
            self.projection = None
            if input_channels[0] != channels:
                self.projection = ConvNorm(input_channels[0], channels, bias=0.0, name="projection")
            self.fusion_weights = None
            if weighted:
                self.fusion_weights = self.add_weight((len(input_channels),), "ones", name="fusion")
            self.depthwise = Conv(channels, None, 3, name="depthwise")
            self.pointwise = ConvNorm(channels, channels, bias=0.0, name="pointwise")
        self.built = True

    def call(
        self, inputs: list[tf.Tensor], *, level_offsets: Sequence[int], training: bool | None = None
    ) -> tf.Tensor:
        first = inputs[0]
        if self.projection is not None:
            first = self.projection(first, training=training)
        terms = [first]
        for x, offset in zip(inputs[1:], level_offsets[1:], strict=True):
            if offset:
                x = upsample(x, like=first) if offset > 0 else _downsample(x)
            terms.append(x)
        if self.fusion_weights is not None:
            weights = tf.nn.relu(self.fusion_weights)
            normalized = tf.unstack(weights / (tf.reduce_sum(weights) + 1e-4))
            terms = [weight * x for weight, x in zip(normalized, terms, strict=True)]
        return self.pointwise(self.depthwise(fused.swish(tf.add_n(terms))), training=training)


def _downsample(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.max_pool2d(x, 3, 2, "SAME")

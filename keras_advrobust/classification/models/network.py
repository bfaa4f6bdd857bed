"""What DeiT and Visformer have in common: input, head, configuration and timm import."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.backbones.normalization import normalize
from keras_advrobust.backbones.timm_checkpoint import TimmCheckpoint
from keras_advrobust.classification.models.layers import Assignments, Linear, small_normal
from keras_advrobust.errors import UserError
from keras_advrobust.layers.fused import pointwise_conv

ImageSize = int | Sequence[int]


class AttentionNetwork(keras.Model):
    """Maps float32 RGB images [B, H, W, 3] in [0, 1] to logits [B, classes].

    A subclass makes its layers, calls `add_head`, and defines `features` and `timm_weights`.
    """

    def __init__(
        self,
        num_classes: int,
        image_size: ImageSize,
        stride: int,
        mean: Sequence[float],
        std: Sequence[float],
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)  # 16 bits would round an attack away
        height, width = (image_size,) * 2 if isinstance(image_size, int) else image_size
        if min(height, width) < stride or height % stride or width % stride:
            raise UserError(
                f"{type(self).__name__} cannot take images of {height}×{width} pixels. "
                f"Set each side of the image size to a multiple of {stride}."
            )
        self.num_classes = num_classes
        self.image_size = (height, width)
        self.mean, self.std = tuple(mean), tuple(std)
        self.input_spec = keras.InputSpec(shape=self.input_shape)

    @classmethod
    def from_timm(cls, source: str, num_classes: int, image_size: ImageSize, **kwargs: Any) -> Self:
        """Builds the network with timm's weights, by name or from a folder.

        Position embeddings are resampled to the image size. The head starts afresh if the class
        count differs. A network shallower than the checkpoint takes its first blocks.
        """
        checkpoint = TimmCheckpoint.open(source)
        network = cls(num_classes, image_size, mean=checkpoint.mean, std=checkpoint.std, **kwargs)
        assignments = list(network.timm_weights(checkpoint))
        if len(checkpoint.tensor("head.bias")) == num_classes:
            assignments += network.head.timm_weights(checkpoint, "head")
        checkpoint.assign(assignments)
        return network

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        return (None, *self.image_size, 3)

    @property
    def output_shape(self) -> tuple[int | None, ...]:
        return (None, self.num_classes)

    def add_head(self, width: int) -> None:
        self.head = Linear(
            width, self.num_classes, bias=True, initializer=small_normal(), name="head"
        )
        self.built = True

    def features(self, normalized: tf.Tensor, training: bool | None) -> tf.Tensor:
        """Maps normalised images to the head's input, [B, width]."""
        raise NotImplementedError

    def timm_weights(self, checkpoint: TimmCheckpoint) -> Assignments:
        """Every weight but the head's."""
        raise NotImplementedError

    def call(self, images: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        images = tf.ensure_shape(tf.cast(images, tf.float32), self.input_shape)
        features = self.features(normalize(images, self.mean, self.std), training)
        return tf.cast(self.head(features), tf.float32)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (input_shape[0], self.num_classes)

    def get_config(self) -> dict[str, Any]:
        return keras.layers.Layer.get_config(self) | {
            "num_classes": self.num_classes,
            "image_size": self.image_size,
            "mean": self.mean,
            "std": self.std,
        }


def resample_positions(grid: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resizes position embeddings [h, w, C] to `size`, in the way timm does."""
    if grid.shape[:2] == tuple(size):
        return grid
    return tf.image.resize(grid, size, "bicubic", antialias=True).numpy()


def conv_kernel(checkpoint: TimmCheckpoint, prefix: str) -> np.ndarray:
    """A convolution's kernel, as [height, width, inputs, outputs]."""
    return checkpoint.tensor(f"{prefix}.weight").transpose(2, 3, 1, 0)


class PatchProjection(keras.layers.Layer):
    """Maps each square patch of [B, H, W, C] to one vector: [B, H / size, W / size, outputs]."""

    def __init__(
        self, inputs: int, outputs: int, size: int, initializer: keras.Initializer
    ) -> None:
        super().__init__(name="proj", autocast=False)  # it computes in its input's precision
        self.size = size
        self.kernel = self.add_weight((size, size, inputs, outputs), initializer, name="kernel")
        self.bias = self.add_weight((outputs,), "zeros", name="bias")
        self.built = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        # A matrix product has much faster gradients on a CPU than a strided convolution.
        _, height, width, channels = x.shape
        rows, columns, line = height // self.size, width // self.size, self.size * channels
        patches = tf.transpose(tf.reshape(x, [-1, self.size, columns, line]), [0, 2, 1, 3])
        patches = tf.reshape(patches, [-1, rows, columns, self.size * line])
        return pointwise_conv(patches, tf.reshape(self.kernel, [self.size * line, -1]), self.bias)

    def timm_weights(self, checkpoint: TimmCheckpoint, prefix: str) -> Assignments:
        yield self.kernel, conv_kernel(checkpoint, prefix)
        yield self.bias, checkpoint.tensor(f"{prefix}.bias")

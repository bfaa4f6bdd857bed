"""The base class of DeiT and Visformer, and what training needs to know of any classifier."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from keras_advrobust.attacks.classifier import Classifier
from keras_advrobust.backbones.normalization import normalize
from keras_advrobust.backbones.timm_checkpoint import Assignments, TimmCheckpoint
from keras_advrobust.classification.models.layers import Linear, small_normal
from keras_advrobust.errors import UserError

ImageSize = int | Sequence[int]

_PROBE_SIDE = 224  # of the test image, for a network that takes any size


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
        super().__init__(autocast=False, **kwargs)  # float16 would round a perturbation away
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

        Position embeddings are resampled to the image size. The head is re-initialised if the class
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
        """Yields every weight but the head's, with its value in the checkpoint."""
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


class OutputSpec(NamedTuple):
    num_classes: int
    are_probabilities: bool


def class_scores(network: keras.Model, images: tf.Tensor, training: bool | None) -> tf.Tensor:
    """Returns the network's one output, out of any list or dict, as float32 [B, classes]."""
    return tf.cast(tf.nest.flatten(network(images, training=training))[0], tf.float32)


def inspect_outputs(network: keras.Model) -> OutputSpec:
    """Finds a built classifier's number of classes, and whether it ends in probabilities."""
    if isinstance(network, AttentionNetwork):
        return OutputSpec(network.num_classes, False)
    blank = tf.zeros([1, *(side or _PROBE_SIDE for side in _input_shape(network)[1:])])
    classifier = Classifier(network)
    tf.function(classifier.logits, autograph=False).get_concrete_function(blank)
    shape = class_scores(network, blank, training=False).shape
    if shape.rank != 2 or shape[1] < 2 or classifier.output_kind == "sigmoid":
        raise UserError(
            f"{network.name} does not choose among classes. Give it one logit for each class, "
            "of shape [batch, classes], with no activation or a softmax."
        )
    return OutputSpec(shape[1], classifier.output_kind != "logits")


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

"""Gives any Keras classifier the one form that attacks need: images in, logits out."""

from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.distributed import replica_count, run_distributed
from keras_advrobust.errors import UserError

Output = TypeVar("Output")


def trace_for_any_batch(function: Callable[..., Output]) -> Callable[..., Output]:
    """Like `tf.function`, but with the first axis of every argument left open.

    Python numbers become tensors too, so only a new image size makes a new graph. Under a
    strategy the replicas share the batch, so the rows of the result must be independent.
    """
    graphs: dict[tuple[Any, ...], Callable[..., Output]] = {}

    def run(*arguments: Any) -> Output:
        if replica_count() > 1:  # a part of a function that is already run_distributed
            return function(*arguments)
        tensors = [tf.convert_to_tensor(value) for value in tf.nest.flatten(arguments)]
        key = tf.distribute.get_strategy(), *(tuple(tensor.shape)[1:] for tensor in tensors)
        if key not in graphs:

            def with_flat_arguments(*values: tf.Tensor) -> Output:
                return run_distributed(function)(*tf.nest.pack_sequence_as(layout, values))

            layout = tf.nest.map_structure(lambda _: None, arguments)
            # AutoGraph would slow the tracing and turn a UserError into its own StagingError.
            traced = tf.function(with_flat_arguments, autograph=False)
            graphs[key] = traced.get_concrete_function(*map(_with_open_batch, tensors))
        return graphs[key](*tensors)

    return run


def _with_open_batch(tensor: tf.Tensor) -> tf.TensorSpec:
    shape = [None, *tensor.shape[1:]] if tensor.shape.rank else []
    return tf.TensorSpec(shape, tensor.dtype)


HIDDEN_LOGITS = "probabilities"
"""The `Classifier.output_kind` of a model whose logits can only be had as logarithms."""

_VALUE_KEEPING_OPERATIONS = ("Identity", "Cast", "Reshape", "Squeeze")
_SMALLEST_PROBABILITY = 1e-35  # its reciprocal, the logarithm's gradient, still fits in float32


class Classifier:
    """A model in inference mode, with its final softmax or sigmoid taken off.

    Attacks wrap a model themselves. Give them one shared wrapper to trace its forward pass once.

    Attributes:
        output_kind: "logits", "softmax", "sigmoid" or "probabilities". None before the first use.
        forward: `logits` as a graph, for passes that need no gradient.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.output_kind: str | None = None
        self.forward = trace_for_any_batch(self.logits)

    @classmethod
    def of(cls, model: "keras.Model | Classifier") -> "Classifier":
        return model if isinstance(model, Classifier) else cls(model)

    def predict(self, images: np.ndarray, batch_size: int) -> np.ndarray:
        """The logits [N, classes] of any number of float32 images [N, H, W, C] in [0, 1]."""
        starts = range(0, len(images), batch_size)
        return np.concatenate([self.forward(images[i : i + batch_size]) for i in starts])

    def logits(self, images: tf.Tensor) -> tf.Tensor:
        """float32 [B, classes], where a lone logit z becomes (0, z). Only for use in a graph."""
        scores = self._scores(images)
        width = scores.shape[1:].num_elements() or self._scores_on_noise(images.shape).shape[1]
        last = _last_computation(scores)
        if last.type in ("Softmax", "Sigmoid"):
            self.output_kind, scores = last.type.lower(), last.inputs[0]
        elif last.type in ("BiasAdd", "MatMul") or not self._gives_probabilities(images.shape):
            self.output_kind = "logits"
        else:
            self.output_kind = HIDDEN_LOGITS
        scores = tf.reshape(tf.cast(scores, tf.float32), [tf.shape(images)[0], width])
        if self.output_kind == HIDDEN_LOGITS:
            probabilities = tf.concat([1 - scores, scores], 1) if width == 1 else scores
            return tf.math.log(probabilities + _SMALLEST_PROBABILITY)
        return tf.pad(scores, [[0, 0], [1, 0]]) if width == 1 else scores

    def _scores(self, images: tf.Tensor) -> tf.Tensor:
        outputs = tf.nest.flatten(self.model(images, training=False))
        if len(outputs) != 1:
            raise UserError(
                f"The model has {len(outputs)} outputs. Wrap it in a keras.Model that returns "
                "only the class scores."
            )
        return outputs[0]

    def _gives_probabilities(self, shape: tf.TensorShape) -> bool:
        """Judges by the values, where the graph does not tell."""
        scores = self._scores_on_noise(shape)
        normalized = scores.shape[1] == 1 or np.allclose(scores.sum(1), 1, atol=0.01)
        return bool(normalized and scores.min() >= 0 and scores.max() <= 1)

    def _scores_on_noise(self, shape: tf.TensorShape) -> np.ndarray:
        strengths = np.linspace(0.1, 1, 8).reshape(-1, 1, 1, 1)
        noise = strengths * np.random.default_rng(0).random((len(strengths), *shape[1:]))
        with tf.init_scope():
            scores = tf.cast(self._scores(tf.constant(noise, tf.float32)), tf.float32)
            return scores.numpy().reshape(len(noise), -1)


def _last_computation(tensor: tf.Tensor) -> tf.Operation:
    operation = tensor.op
    while operation.type in _VALUE_KEEPING_OPERATIONS:
        operation = operation.inputs[0].op
    return operation

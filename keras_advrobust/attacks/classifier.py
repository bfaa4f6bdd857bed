"""Wraps any Keras classifier as a function from images to logits, traced for any batch size."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.attacks.losses import log_odds_of_error
from keras_advrobust.attacks.signed_gradient import input_gradient
from keras_advrobust.distributed import replica_count, run_distributed
from keras_advrobust.errors import UserError

HIDDEN_LOGITS = "probabilities"
"""The `Classifier.output_kind` of a model whose logits must be recovered by a logarithm."""

_PASS_THROUGH_OPERATIONS = ("Identity", "Cast", "Reshape", "Squeeze")
_SMALLEST_PROBABILITY = 1e-35  # its reciprocal, the logarithm's gradient, still fits in float32

Output = TypeVar("Output")


def traced_method(method: Callable[..., Any]) -> Any:
    """Decorates a method with `trace_for_any_batch`. Each object keeps its own graphs."""
    return functools.cached_property(lambda self: trace_for_any_batch(method.__get__(self)))


class Classifier:
    """A model in inference mode, with its final softmax or sigmoid removed.

    An attack wraps its model itself. Give several attacks one wrapper to trace the model only once.

    Attributes:
        output_kind: "logits", "softmax", "sigmoid" or "probabilities". None before the first use.
        forward: Maps float32 images [B, H, W, C] in [0, 1] to logits. It is `logits`, traced.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.output_kind: str | None = None
        self.forward = trace_for_any_batch(self.logits)

    @classmethod
    def wrap(cls, model: "keras.Model | Classifier") -> "Classifier":
        return model if isinstance(model, Classifier) else cls(model)

    def predict(self, images: np.ndarray, batch_size: int) -> np.ndarray:
        """Returns the logits [N, classes] of N float32 images [N, H, W, C] in [0, 1]."""
        starts = range(0, len(images), batch_size)
        return np.concatenate([self.forward(images[i : i + batch_size]) for i in starts])

    def logits(self, images: tf.Tensor) -> tf.Tensor:
        """Returns float32 [B, classes]; one logit z becomes (0, z). It works only in a graph."""
        scores = self._scores(images)
        width = scores.shape[1:].num_elements() or self._scores_on_noise(images.shape).shape[1]
        last_op = _last_computation(scores)
        if last_op.type in ("Softmax", "Sigmoid"):
            self.output_kind, scores = last_op.type.lower(), last_op.inputs[0]
        elif last_op.type in ("BiasAdd", "MatMul") or not self._gives_probabilities(images.shape):
            self.output_kind = "logits"
        else:
            self.output_kind = HIDDEN_LOGITS
        scores = tf.reshape(tf.cast(scores, tf.float32), [tf.shape(images)[0], width])
        if self.output_kind == HIDDEN_LOGITS:
            probabilities = tf.concat([1 - scores, scores], 1) if width == 1 else scores
            return tf.math.log(probabilities + _SMALLEST_PROBABILITY)
        return tf.pad(scores, [[0, 0], [1, 0]]) if width == 1 else scores

    @traced_method
    def loss_gradient(self, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Returns each image's cross-entropy gradient [B, H, W, C], up to a positive factor."""
        return input_gradient(lambda x: log_odds_of_error(self.logits(x), labels), images)

    def _scores(self, images: tf.Tensor) -> tf.Tensor:
        outputs = tf.nest.flatten(self.model(images, training=False))
        if len(outputs) != 1:
            raise UserError(
                f"The model has {len(outputs)} outputs. Wrap it in a keras.Model that returns "
                "only the class scores."
            )
        return outputs[0]

    def _gives_probabilities(self, shape: tf.TensorShape) -> bool:
        """Decides from the output values, for a graph whose last operation does not show it."""
        scores = self._scores_on_noise(shape)
        normalized = scores.shape[1] == 1 or np.allclose(scores.sum(1), 1, atol=0.01)
        return bool(normalized and scores.min() >= 0 and scores.max() <= 1)

    def _scores_on_noise(self, shape: tf.TensorShape) -> np.ndarray:
        amplitudes = np.linspace(0.1, 1, 8).reshape(-1, 1, 1, 1)
        noise = amplitudes * np.random.default_rng(0).random((len(amplitudes), *shape[1:]))
        with tf.init_scope():
            scores = tf.cast(self._scores(tf.constant(noise, tf.float32)), tf.float32)
            return scores.numpy().reshape(len(noise), -1)


def trace_for_any_batch(function: Callable[..., Output]) -> Callable[..., Output]:
    """Like `tf.function`, but leaves the batch axis open, so a shrinking batch is not retraced.

    Python numbers become tensors too, so only a new image size makes a new graph. Under a
    strategy the batch is split across replicas, so the rows of the result must be independent.
    """
    graphs: dict[tuple[Any, ...], Callable[..., Output]] = {}

    def run(*arguments: Any) -> Output:
        if replica_count() > 1:  # the caller is already running on a replica
            return function(*arguments)
        tensors = [tf.convert_to_tensor(value) for value in tf.nest.flatten(arguments)]
        key = tf.distribute.get_strategy(), *(tuple(tensor.shape)[1:] for tensor in tensors)
        if key not in graphs:

            def with_flat_arguments(*values: tf.Tensor) -> Output:
                return run_distributed(function)(*tf.nest.pack_sequence_as(structure, values))

            structure = tf.nest.map_structure(lambda _: None, arguments)
            # AutoGraph would slow the tracing and turn a UserError into its own StagingError.
            traced = tf.function(with_flat_arguments, autograph=False)
            graphs[key] = traced.get_concrete_function(*map(_with_open_batch, tensors))
        return graphs[key](*tensors)

    return run


def _with_open_batch(tensor: tf.Tensor) -> tf.TensorSpec:
    shape = [None, *tensor.shape[1:]] if tensor.shape.rank else []
    return tf.TensorSpec(shape, tensor.dtype)


def _last_computation(tensor: tf.Tensor) -> tf.Operation:
    operation = tensor.op
    while operation.type in _PASS_THROUGH_OPERATIONS:
        operation = operation.inputs[0].op
    return operation

"""Contour Attention Preserving training (Xiang et al., 2023)."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.classification.methods.base import Samples
from keras_advrobust.classification.methods.losses import cross_entropy, kl_between
from keras_advrobust.classification.methods.weight_noise import WeightNoiseMethod
from keras_advrobust.classification.models.layers import SelfAttention
from keras_advrobust.classification.models.network import require_built
from keras_advrobust.distributed import global_size
from keras_advrobust.errors import UserError
from keras_advrobust.step import Gradients, Logs
from keras_advrobust.utils.private_api import all_layers
from keras_advrobust.utils.validation import require_count, require_positive

Kernels = Sequence[keras.Variable | Sequence[keras.Variable]]


class CAP(WeightNoiseMethod):
    """Adversarial training under noise on the attention kernels. The defaults are the paper's.

    Args:
        network: A built classifier, which is trained in place.
        kernels: The weights that get noise. Those in an inner list share one norm. None finds the
            attention kernels of DeiT, Visformer and every `keras.layers.MultiHeadAttention`.
        inner_distance: What the attack maximises: "kl" or "se" (squared error) from the clean
            prediction, or "ce" (cross-entropy) from the label.
        outer_distance: The training loss: "se" for two squared errors, or "kl" for that of TRADES.
        beta: The weight of the distance between clean and adversarial predictions.
        use_filter: Whether the filtered image softens the label and enters the surrogate loss.
        filter_radius: The guided filter's radius. 2 makes windows of 5×5.
        filter_temperature: The variance, on the [0, 1] scale, that separates texture from contour.
        label_softening: The weight of the filtered image's prediction in the soft label.
        use_noise: Whether the attention kernels are perturbed.
        gamma: The noise's norm, as a fraction of its kernel's norm.
        surrogate_beta: The weight of the surrogate loss's KL term. None means `beta`.
        **kwargs: `noise_warmup_steps`, and the arguments of `MultiStepMethod`.
    """

    title = "CAP"

    def __init__(
        self,
        network: keras.Model,
        *,
        kernels: Kernels | None = None,
        inner_distance: str = "kl",
        outer_distance: str = "se",
        beta: float = 3.0,
        use_filter: bool = True,
        filter_radius: int = 2,
        filter_temperature: float = 0.003,
        label_softening: float = 0.03,
        use_noise: bool = True,
        gamma: float = 1e-4,
        surrogate_beta: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            network,
            _kernel_groups(network, kernels) if use_noise else [],
            inner_distance=inner_distance,
            outer_distance=outer_distance,
            beta=beta,
            gamma=gamma,
            **kwargs,
        )
        require_count("CAP.filter_radius", filter_radius)
        require_positive("CAP.filter_temperature", filter_temperature)
        self.use_filter, self.label_softening = use_filter, label_softening
        self.filter_radius, self.filter_temperature = filter_radius, filter_temperature
        self.use_noise = use_noise
        self.surrogate_beta = beta if surrogate_beta is None else surrogate_beta

    def unpack(self, data: Any) -> Samples:
        """Also puts the filtered images in the samples' `extra`."""
        samples = super().unpack(data)
        if not self.use_filter:
            return samples
        filtered = self_guided_filter(samples.images, self.filter_radius, self.filter_temperature)
        return samples._replace(extra=filtered)

    def perturbed_weights(self, samples: Samples) -> contextlib.AbstractContextManager[None]:
        if not self.use_noise:
            return contextlib.nullcontext()
        size = global_size(samples.images)
        return self.noise(self.sum_over_batch(self._surrogate_gradients, samples, size)[0])

    def surrogate_losses(self, samples: Samples) -> tf.Tensor:
        """Returns the losses [B] that the noise increases (the paper's equation 3)."""
        logits = self(samples.images, training=True)
        losses = cross_entropy(samples.targets, logits)
        if not self.use_filter:
            return losses
        return losses - self.surrogate_beta * kl_between(logits, self(samples.extra, training=True))

    def training_targets(self, samples: Samples) -> tf.Tensor:
        if not self.use_filter:
            return samples.targets
        predicted = tf.nn.softmax(self(samples.extra, training=True))
        return samples.targets + self.label_softening * (predicted - samples.targets)

    def _surrogate_gradients(self, samples: Samples, size: tf.Tensor) -> tuple[Gradients, Logs]:
        return self.noise_directions(lambda: self.surrogate_losses(samples), size), {}


def self_guided_filter(images: tf.Tensor, radius: int = 2, temperature: float = 0.003) -> tf.Tensor:
    """The guided filter (He, Sun and Tang, 2010), with each channel as its own guide.

    It smooths texture and keeps contours.

    Args:
        images: float32 [B, H, W, C] in [0, 1].
        radius: Windows have a side of `2 * radius + 1`, and are cut off at the image's border.
        temperature: Windows whose variance is well below this are flattened, and those well
            above it are kept.

    Returns:
        Images of the same shape and range.
    """

    def window_mean(x: tf.Tensor) -> tf.Tensor:
        return tf.nn.avg_pool2d(x, 2 * radius + 1, 1, "SAME")

    mean = window_mean(images)
    variance = tf.maximum(window_mean(images * images) - mean * mean, 0.0)
    edge_weight = variance / (variance + temperature)
    return window_mean(edge_weight) * images + window_mean((1 - edge_weight) * mean)


def _kernel_groups(network: keras.Model, kernels: Kernels | None) -> list[list[keras.Variable]]:
    """Returns `kernels`, or else the trainable attention kernels, in groups that share a norm."""
    require_built(network)
    trainable = {id(weight) for weight in network.trainable_weights}
    if kernels is None:
        groups = [[k for k in group if id(k) in trainable] for group in _attention_groups(network)]
    else:
        groups = [list(each) if isinstance(each, Sequence) else [each] for each in kernels]
        given = [id(kernel) for group in groups for kernel in group]
        if not trainable.issuperset(given) or len(set(given)) < len(given):
            raise UserError(
                f"CAP's `kernels` must be among the trainable_weights of {network.name}, each once."
            )
    if not any(groups):
        raise UserError(
            f"{network.name} has no trainable MultiHeadAttention kernels to put CAP's noise on. "
            "List others as `kernels=[...]`, or set `use_noise=False`."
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

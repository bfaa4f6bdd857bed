"""Adversarial weight perturbation (Wu, Xia and Wang, 2020)."""

from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.classification.methods.base import Samples
from keras_advrobust.classification.methods.weight_noise import WeightNoiseMethod
from keras_advrobust.classification.models.network import require_built
from keras_advrobust.distributed import global_size, replicas
from keras_advrobust.errors import UserError
from keras_advrobust.step import Gradients, Logs
from keras_advrobust.utils.private_api import is_in_xla

_ADVERSARIAL = "attacked"


class AWP(WeightNoiseMethod):
    """TRADES-AWP: after the attack, every kernel is perturbed to increase the loss.

    Args:
        network: A built classifier, which is trained in place.
        beta: The weight of the robust term.
        inner_distance: What the attack maximises, as for `TRADES`.
        gamma: The noise's norm, as a fraction of its kernel's norm.
        **kwargs: `noise_warmup_steps`, and the other arguments of `TRADES`.
    """

    title = "AWP"

    def __init__(
        self,
        network: keras.Model,
        *,
        beta: float = 6.0,
        inner_distance: str = "kl",
        gamma: float = 0.005,
        **kwargs: Any,
    ) -> None:
        require_built(network)
        groups = [[weight] for weight in network.trainable_weights if "kernel" in weight.name]
        if not groups:
            raise UserError(f"{network.name} has no trainable weight named kernel for AWP's noise.")
        super().__init__(
            network, groups, beta=beta, inner_distance=inner_distance, gamma=gamma, **kwargs
        )

    def compute_gradients(self, data: Any) -> tuple[Gradients, Logs]:
        # Both passes need the same adversarial images. `sum_over_batch` returns only sums, so each
        # micro-batch of the first pass writes its images into its own rows of a batch of zeros.
        samples = self.unpack(data)
        size = global_size(samples.images)
        rows, empty = self._place_in_global_batch(samples.images)
        directions, first_logs = self.sum_over_batch(
            self._attack_and_noise_directions, samples._replace(extra=rows), size, empty
        )
        adversarial = tf.gather(first_logs.pop(_ADVERSARIAL), rows)
        samples = samples._replace(extra=tf.ensure_shape(adversarial, samples.images.shape))
        with self.noise(directions):
            gradients, logs = self.sum_over_batch(self.loss_gradients, samples, size)
        return gradients, logs | first_logs

    def sample_losses(self, samples: Samples, tape: tf.GradientTape) -> tuple[tf.Tensor, tf.Tensor]:
        clean = self(samples.images, training=True)
        return self.outer_losses(samples, clean, adversarial=samples.extra), clean

    def _attack_and_noise_directions(
        self, samples: Samples, size: tf.Tensor, empty: tf.Tensor
    ) -> tuple[Gradients, Logs]:
        adversarial = self.attack(samples)
        directions = self.noise_directions(
            lambda: self.outer_losses(samples, self(samples.images, training=True), adversarial),
            size,
        )
        scattered = tf.tensor_scatter_nd_update(empty, samples.extra[:, None], adversarial)
        return directions, {_ADVERSARIAL: scattered}

    def _place_in_global_batch(self, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the global indices [B] of this replica's images, and a global batch of zeros."""
        count, *shape = keras.ops.shape(images)
        shard_size = count
        if self.micro_batch_size is None and not is_in_xla():  # those two imply equal shards
            counts = replicas.all_gather(tf.cast(count, tf.float32))
            shard_size = tf.cast(tf.reduce_max(counts), tf.int32)
        rows = replicas.first_sample(shard_size) + tf.range(count)
        return rows, tf.zeros([shard_size * replicas.replica_count(), *shape])

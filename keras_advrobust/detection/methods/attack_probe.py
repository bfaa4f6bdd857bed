"""Shows in TensorBoard whether the training attack does more harm than noise of its size."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_advrobust.attacks.signed_gradient import LEVEL, signed_step
from keras_advrobust.detection.methods.det_advprop import DetAdvProp
from keras_advrobust.layers import fused, rng
from keras_advrobust.layers.recomputation import recomputing
from keras_advrobust.utils.runtime import after, compile_function

_IMAGES = 2


class AttackProbe:
    """Runs a model's first attack on one device, and changes no weight."""

    def __init__(self, model: DetAdvProp) -> None:
        self._model = model

    def measure(self, images: tf.Tensor, targets: Any) -> dict[str, tf.Tensor]:
        """The adversarial `images`, and the loss's relative `attack_rise` and `noise_rise`."""
        model, attack = self._model, self._model.attacks[0]
        seeds, radius = model.sample_seeds(images), attack.epsilon * LEVEL
        with fused.fast_gradients(), recomputing(model.recompute):
            result = attack(model.network, model.detection_loss, images, targets, seeds)
            signs = after(result.images, rng.normal(rng.fold_in(seeds, 1), images.shape[1:]))
            noisy = signed_step(images, signs, radius, images, radius)
            before, rises = tf.reduce_sum(result.loss_before), {}
            for name, x in ("attack_rise", result.images), ("noise_rise", noisy):
                loss = tf.reduce_sum(attack.score(model.network, model.detection_loss, x, targets))
                rises[name] = tf.math.divide_no_nan(loss - before, before)
        return {"images": result.images} | rises

    def write_summaries(self, images: tf.Tensor, targets: Any) -> None:
        if isinstance(self._model.distribute_strategy, tf.distribute.TPUStrategy):
            return  # a TPU's variables serve only functions that all its cores run
        count = min(self._model.micro_batch_size or _IMAGES, _IMAGES)
        clean, targets = tf.nest.map_structure(lambda x: x[:count], (images, targets))
        probe = self._measure(clean, targets)
        tf.summary.scalar("attack/loss_rise", probe["attack_rise"])
        tf.summary.scalar("attack/loss_rise_of_random_signs", probe["noise_rise"])
        perturbation = (tf.sign(probe["images"] - clean) + 1) / 2
        pictures = tf.concat([clean, probe["images"], perturbation], 2)
        tf.summary.image("clean, adversarial, perturbation", pictures)

    @functools.cached_property
    def _measure(self) -> Callable[..., dict[str, tf.Tensor]]:
        return compile_function(self.measure, self._model.uses_xla)

"""Logs to TensorBoard whether the training attack raises the loss more than random noise does."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_advrobust.attacks.signed_gradient import EPSILON_UNIT, signed_step
from keras_advrobust.detection.methods.det_advprop import DetAdvProp
from keras_advrobust.layers import fused, rng
from keras_advrobust.layers.recomputation import recomputing
from keras_advrobust.utils.runtime import compile_function, with_dependencies

_MAX_IMAGES = 2


class AttackProbe:
    """Runs a model's first attack on one device, and changes no weight."""

    def __init__(self, model: DetAdvProp) -> None:
        self._model = model

    def measure(self, images: tf.Tensor, targets: Any) -> dict[str, tf.Tensor]:
        """Returns the adversarial `images`, and the relative loss increase by attack and noise."""
        model, attack = self._model, self._model.attacks[0]
        seeds, eps = model.sample_seeds(images), attack.epsilon * EPSILON_UNIT
        with fused.fast_gradients(), recomputing(model.recompute):
            result = attack(model.network, model.detection_loss, images, targets, seeds)
            noise = rng.normal(rng.fold_in(seeds, 1), images.shape[1:])
            noisy = signed_step(images, with_dependencies(result.images, noise), eps, images, eps)
            before, rises = tf.reduce_sum(result.loss_before), {}
            for name, x in ("attack_rise", result.images), ("noise_rise", noisy):
                loss = tf.reduce_sum(attack.score(model.network, model.detection_loss, x, targets))
                rises[name] = tf.math.divide_no_nan(loss - before, before)
        return {"images": result.images} | rises

    def write_summaries(self, images: tf.Tensor, targets: Any) -> None:
        if isinstance(self._model.distribute_strategy, tf.distribute.TPUStrategy):
            return  # TPU variables work only in functions that run on every core
        count = min(self._model.micro_batch_size or _MAX_IMAGES, _MAX_IMAGES)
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

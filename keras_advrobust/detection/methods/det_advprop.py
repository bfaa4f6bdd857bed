"""The Det-AdvProp training step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_advrobust import distributed
from keras_advrobust.detection.methods.losses import DetectionLoss
from keras_advrobust.detection.methods.max_max_attack import (
    MaxMaxAttack,
    MaxMaxResult,
    PerImageLosses,
)
from keras_advrobust.errors import UserError
from keras_advrobust.layers import MAIN, add_branch, norm_mode, rng, split_norms
from keras_advrobust.step import Gradients, Logs, TrainingStep
from keras_advrobust.utils.runtime import with_dependencies

_LOSSES = ("class_loss", "box_loss", "decay_loss")
_ADVERSARIAL_LOSSES = ("adversarial_class_loss", "adversarial_box_loss")
_PAPER_ATTACK = MaxMaxAttack()


class _Samples(NamedTuple):
    images: tf.Tensor
    targets: Any
    seeds: tf.Tensor


class _Pass(NamedTuple):
    branch: str
    samples: _Samples
    weight: tf.Tensor  # scales its summed loss to an estimate of the whole micro-batch's


class DetAdvProp(TrainingStep):
    """Trains a detector on clean images and, through auxiliary BatchNorm, on adversarial ones.

    `fit` takes batches of (images, targets): float32 RGB [B, H, W, 3] in [0, 1], and any nest of
    [B, ...] that the loss reads. The auxiliary weights belong to this wrapper and start as copies
    of the main ones, so load the network's weights first. `network` stays a plain detector.

    Args:
        network: A built detector with SplitBatchNormalization, which is trained in place.
        attack: None gives vanilla training. Each attack in a list adds a pass through its branch.
        detection_loss: Returns per-image class and box losses. Their sums are divided by 1 plus its
            `count_positives(targets)`, or else by the batch size. None means `DetectionLoss()`.
        adversarial_share: Below 1, this fraction of each batch is used only as adversarial images,
            and the rest only as clean ones. A micro-batch of one image is used both ways.
        weight_decay: Adds this times half the sum of squared kernels to the loss.
        clip_norm: Clips each gradient's norm, and then their global norm.
        seed: Seeds drop-connect and the targeted attack's labels.
    """

    def __init__(
        self,
        network: keras.Model,
        attack: MaxMaxAttack | Sequence[MaxMaxAttack] | None = _PAPER_ATTACK,
        detection_loss: PerImageLosses | None = None,
        adversarial_share: float = 1.0,
        weight_decay: float = 4e-5,
        clip_norm: float | None = 10.0,
        seed: int = 0,
    ) -> None:
        super().__init__(network, seed=seed, clip_norm=clip_norm, name="det_advprop")
        if not 0 < adversarial_share <= 1:
            raise UserError(f"`adversarial_share` must be in (0, 1], not {adversarial_share}.")
        attacks = attack if isinstance(attack, Sequence) else [attack] if attack else []
        self.attacks = tuple(attacks)
        self.detection_loss = detection_loss or DetectionLoss()
        self.adversarial_share = adversarial_share
        self.weight_decay = weight_decay
        branches = dict.fromkeys(each.branch for each in attacks if each.branch != MAIN)
        self.auxiliary_weights = [w for name in branches for w in add_branch(network, name)]
        names = ["loss", *_LOSSES, *(["gradient_norm"] if clip_norm else [])]
        if attacks:
            names += [*_ADVERSARIAL_LOSSES, "attack_loss_rise"]
            choices = (name for each in attacks if len(each.losses) > 1 for name in each.losses)
            names += [f"{name}_attack_wins" for name in dict.fromkeys(choices)]
        self.trackers = [keras.metrics.Mean(name=name) for name in names]

    def call(self, images: tf.Tensor, training: bool | None = None) -> Any:
        return self.network(images, training=training)

    def test_step(self, data: tuple[tf.Tensor, Any]) -> Logs:
        images, targets = _unpack_batch(data)
        losses = self.detection_loss(self.network(images, training=False), targets)
        sums = distributed.all_reduce_sum([tf.reduce_sum(loss) for loss in losses])
        class_loss, box_loss = tf.unstack(tf.stack(sums) / self._normalizer(images, targets))
        logs = {"loss": class_loss + box_loss, "class_loss": class_loss, "box_loss": box_loss}
        return self.track(logs)

    def compute_gradients(self, data: tuple[tf.Tensor, Any]) -> tuple[Gradients, Logs]:
        images, targets = _unpack_batch(data)
        if self.auxiliary_weights and not split_norms(self.network):
            raise UserError("After convert_to_plain, this DetAdvProp cannot train the network.")
        samples = _Samples(images, targets, self.sample_seeds(images))
        normalizer = self._normalizer(images, targets)
        gradients, logs = self.sum_over_batch(self._gradients, samples, normalizer)
        logs["decay_loss"] = self._add_weight_penalties(gradients)
        logs["loss"] = tf.add_n([logs[n] for n in (*_LOSSES, *_ADVERSARIAL_LOSSES) if n in logs])
        if self.attacks:
            before, attacked = logs.pop("before"), logs.pop("attacked")
            logs["attack_loss_rise"] = tf.math.divide_no_nan(logs.pop("after") - before, before)
            logs |= {name: logs[name] / attacked for name in logs if name.endswith("_wins")}
        return gradients, logs

    def _add_weight_penalties(self, gradients: Gradients) -> tf.Tensor:
        """Adds the gradients of weight decay and of the weights' regularizers. Returns the loss."""
        squares, penalty = [0.0], tf.constant(0.0)
        for index, weight in enumerate(self.trainable_weights):
            if weight.ndim > 1:
                kernel = tf.convert_to_tensor(weight)
                gradients[index] += self.weight_decay * kernel
                squares.append(tf.nn.l2_loss(kernel))
            if weight.regularizer is not None:
                with tf.GradientTape() as tape:
                    term = weight.regularizer(weight)
                gradients[index] += tape.gradient(term, weight.value)
                penalty += term
        return penalty + self.weight_decay * tf.add_n(squares)

    def _normalizer(self, images: tf.Tensor, targets: Any) -> tf.Tensor:
        if hasattr(self.detection_loss, "count_positives"):
            return 1 + distributed.all_reduce_sum(self.detection_loss.count_positives(targets))
        return distributed.global_size(images)

    def _gradients(self, samples: _Samples, normalizer: tf.Tensor) -> tuple[Gradients, Logs]:
        """Runs the paper's Algorithm 1. Its logs are sums, which `compute_gradients` divides."""
        clean, to_attack = self._split(samples)
        scale = self.loss_scale() / normalizer
        results: list[MaxMaxResult] = []
        passes = [_Pass(MAIN, clean, _size(samples) / _size(clean) / normalizer)]
        for number, attack in enumerate(self.attacks, start=1):
            images, targets, seeds = with_dependencies(results, to_attack)
            seeds = rng.fold_in(seeds, 2 * number)
            results.append(attack(self.network, self.detection_loss, images, targets, seeds, scale))
            attacked = _Samples(results[-1].images, targets, rng.fold_in(seeds, 1))
            weight = _size(samples) / _size(attacked) / normalizer
            passes.append(_Pass(attack.branch, attacked, weight))
        gradients, losses = self._run_passes(passes, results)

        sums = [
            (name, passes[0].weight * loss) for name, loss in zip(_LOSSES, losses[0], strict=False)
        ]
        for attack, result, each, pair in zip(
            self.attacks, results, passes[1:], losses[1:], strict=True
        ):
            sums += zip(_ADVERSARIAL_LOSSES, [each.weight * loss for loss in pair], strict=True)
            loss_after = tf.add_n(pair) if result.loss_after is None else result.loss_after
            sums += [
                ("before", result.loss_before),
                ("after", loss_after),
                ("attacked", tf.ones_like(loss_after)),
            ]
            for index, name in enumerate(attack.losses):
                sums.append((f"{name}_attack_wins", tf.cast(result.winners == index, tf.float32)))
        logs: Logs = {}
        for name, values in sums:
            logs[name] = logs.get(name, 0.0) + tf.reduce_sum(values)
        return gradients, logs

    def _run_passes(
        self, passes: list[_Pass], after: Any
    ) -> tuple[Gradients, list[list[tf.Tensor]]]:
        """Returns the summed gradients, and each pass's class and box losses [B].

        Branches run one after another. Passes through one branch share a batch and its statistics.
        """
        weights = [weight.value for weight in self.trainable_weights]
        terms: list[list[tf.Tensor]] = [[] for _ in weights]
        losses: list[list[tf.Tensor]] = [[] for _ in passes]
        for branch in dict.fromkeys(each.branch for each in reversed(passes)):
            numbers = [number for number, each in enumerate(passes) if each.branch == branch]
            parts = [passes[number].samples for number in numbers]
            images, targets, seeds = tf.nest.map_structure(lambda *x: tf.concat(x, 0), *parts)
            images = with_dependencies([after, terms], images)
            tape = tf.GradientTape(watch_accessed_variables=False)
            with tape, norm_mode(branch, step=self.steps_taken()), rng.seeded_layers(seeds):
                tape.watch(weights)
                pair = self.detection_loss(self.network(images, training=True), targets)
                sizes = [tf.shape(part.images)[0] for part in parts]
                for number, *own in zip(numbers, *(tf.split(x, sizes) for x in pair), strict=True):
                    losses[number] = own
                total = sum(passes[n].weight * tf.reduce_sum(tf.add_n(losses[n])) for n in numbers)
                total *= self.loss_scale()
            for term, gradient in zip(terms, tape.gradient(total, weights), strict=True):
                if gradient is not None:  # a pass reaches only one branch's gamma and beta
                    term.append(tf.convert_to_tensor(gradient))
        gradients = [
            sum(term[1:], term[0]) if term else tf.zeros(weight.shape)
            for term, weight in zip(terms, weights, strict=True)
        ]
        return gradients, losses

    def _split(self, samples: _Samples) -> tuple[_Samples, _Samples]:
        """Returns the samples to train on clean, and those to attack."""
        size = samples.images.shape[0]
        if self.adversarial_share == 1 or not self.attacks or size == 1:
            return samples, samples
        if size is None:
            raise UserError(
                "An `adversarial_share` below 1 needs batches of a fixed size. Make them with "
                "drop_remainder=True."
            )
        count = min(max(round(self.adversarial_share * size), 1), size - 1)
        clean, to_attack = slice(count, None), slice(count)
        return _slice(samples, clean), _slice(samples, to_attack)


class HeadTraining(DetAdvProp):
    """Vanilla training of the pyramid and heads on a frozen backbone, as a warm-up stage.

    A step costs under half of a full one, and the gradients of untrained heads do not reach the
    backbone. The main BatchNorm branch is copied to the auxiliary ones, for `next_stage` to use.
    """

    def __init__(self, next_stage: DetAdvProp) -> None:
        options = {
            name: getattr(next_stage, name) for name in ("weight_decay", "clip_norm", "seed")
        }
        super().__init__(next_stage.network, None, next_stage.detection_loss, **options)

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        frozen = {id(weight) for weight in self.network.backbone.weights}
        return [weight for weight in super().trainable_weights if id(weight) not in frozen]

    def train_step(self, data: Any) -> Logs:
        logs = super().train_step(data)
        for norm in (each for each in split_norms(self.network) if not each.frozen_statistics):
            for branch in (each for name, each in norm.branches.items() if name != MAIN):
                for copy, weight in zip(branch.weights, norm.branches[MAIN].weights, strict=True):
                    copy.assign(weight)
        return logs


def _slice(samples: _Samples, rows: slice) -> _Samples:
    return tf.nest.map_structure(lambda x: x[rows], samples)


def _size(samples: _Samples) -> tf.Tensor:
    return tf.cast(tf.shape(samples.images)[0], tf.float32)


def _unpack_batch(data: tuple[tf.Tensor, Any]) -> tuple[tf.Tensor, Any]:
    images, targets, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if targets is None or sample_weight is not None:
        raise UserError("DetAdvProp takes batches of (images, targets), with no sample weights.")
    return tf.nest.map_structure(tf.convert_to_tensor, (images, targets))

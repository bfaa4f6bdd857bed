"""The Det-AdvProp training step."""

from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.detection.losses import DetectionLoss, Outputs
from keras_advrobust.detection.max_max_attack import ADVERSARIAL, MaxMaxAttack
from keras_advrobust.detection.targets import Targets
from keras_advrobust.errors import UserError
from keras_advrobust.layers import MAIN, add_branch, fused, norm_mode
from keras_advrobust.layers.ordering import after
from keras_advrobust.settings import require_count

Batch = tuple[tf.Tensor, Targets]
Gradients = list[tf.Tensor]
Logs = dict[str, tf.Tensor]

_LOGS = ("loss", "class_loss", "box_loss", "decay_loss", "gradient_norm")
_ATTACK_LOGS = (
    "adversarial_class_loss",
    "adversarial_box_loss",
    "class_attack_wins",
    "box_attack_wins",
    "attack_loss_rise",
)
_PAPER_ATTACK = MaxMaxAttack()


class DetAdvProp(keras.Model):
    """Trains a detector on clean images and, through auxiliary BatchNorm, on adversarial ones.

    `fit` takes batches of (images, targets): float32 RGB [B, H, W, 3] in [0, 1], and
    `assign_targets`' results. The auxiliary weights belong to this wrapper and start as copies
    of the main ones, so load the network's weights first. `network` stays a plain detector.

    Args:
        network: A built detector with SplitBatchNormalization that returns `Outputs`.
        attack: None gives vanilla training.
        detection_loss: Gives per-image class and box losses.
        weight_decay: Adds this times half the sum of squared convolution kernels to the loss.
        clip_norm: Limits each gradient's norm, and then their joint norm.
        micro_batch_size: Splits a batch into equal parts of at most this size, whose gradients
            are averaged. Each part has its own batch statistics.
        seed: For the targeted attack's labels.
    """

    def __init__(
        self,
        network: keras.Model,
        attack: MaxMaxAttack | None = _PAPER_ATTACK,
        detection_loss: DetectionLoss | None = None,
        weight_decay: float = 4e-5,
        clip_norm: float = 10.0,
        micro_batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(name="det_advprop")
        if micro_batch_size is not None:
            require_count("DetAdvProp.micro_batch_size", micro_batch_size)
        self.network = network
        self.attack = attack
        self.detection_loss = detection_loss or DetectionLoss()
        self.weight_decay = weight_decay
        self.clip_norm = clip_norm
        self.micro_batch_size = micro_batch_size
        self.seed = seed
        self.auxiliary_weights = add_branch(network, ADVERSARIAL) if attack else []
        names = _LOGS + _ATTACK_LOGS if attack else _LOGS
        self.trackers = [keras.metrics.Mean(name=name) for name in names]
        self.built = True

    @property
    def metrics(self) -> list[keras.Metric]:
        return list(self.trackers)

    def call(self, images: tf.Tensor, training: bool | None = None) -> Outputs:
        return self.network(images, training=training)

    def train_step(self, data: Batch) -> Logs:
        gradients, logs = self.compute_gradients(_without_sample_weight(data))
        replicas = tf.distribute.get_replica_context()
        count = replicas.num_replicas_in_sync
        if count > 1:  # clipping must see the whole batch's gradient
            gradients = replicas.all_reduce("MEAN", gradients)
        # The optimizer sums over the replicas again.
        gradients, logs["gradient_norm"] = _clip(gradients, self.clip_norm, then_scale=1 / count)
        self.optimizer.apply(gradients, self.trainable_weights)
        return self._track(logs)

    def test_step(self, data: Batch) -> Logs:
        images, targets = _without_sample_weight(data)
        losses = self.detection_loss(self.network(images, training=False), targets)
        class_loss, box_loss = (tf.reduce_sum(loss) for loss in losses)
        logs = {"loss": class_loss + box_loss, "class_loss": class_loss, "box_loss": box_loss}
        return self._track(logs)

    def compute_gradients(self, batch: Batch) -> tuple[Gradients, Logs]:
        """This replica's unclipped gradients for `trainable_weights`. Updates the statistics."""
        with fused.fast_gradients():
            gradients, logs = self._average_over_parts(batch)
        logs["decay_loss"] = tf.constant(0.0)
        for index, weight in enumerate(self.trainable_weights):
            if weight.ndim > 1:
                kernel = tf.convert_to_tensor(weight)
                gradients[index] += self.weight_decay * kernel
                logs["decay_loss"] += tf.nn.l2_loss(kernel)
        logs["decay_loss"] *= self.weight_decay
        logs["loss"] = tf.add_n([value for name, value in logs.items() if name.endswith("_loss")])
        return gradients, logs

    def probe_attack(self, batch: Batch) -> Logs:
        """Sets the attack against noise of the same size, and changes no weight.

        Returns:
            `images`, the adversarial ones, and the relative rise of the adversarial pass's loss
            on them (`attack_rise`) and under random signs (`noise_rise`).
        """
        assert self.attack is not None
        images, targets = batch
        seed = self._seed_for_part(0)
        with fused.fast_gradients():
            result = self.attack(self.network, self.detection_loss, images, targets, seed)
            signs = after(result.images, tf.random.stateless_normal(tf.shape(images), seed))
            noisy = self.attack.step(images, signs)
            rises = {}
            for name, x in ("attack_rise", result.images), ("noise_rise", noisy):
                loss = self.attack.score(self.network, self.detection_loss, x, targets)
                rises[name] = _relative_rise(result.loss_before, loss)
        return {"images": result.images} | rises

    def _average_over_parts(self, batch: Batch) -> tuple[Gradients, Logs]:
        parts = self._count_parts(batch[0].shape[0])
        if parts == 1:
            return self._algorithm_1(batch, self._seed_for_part(0))
        stacked = tf.nest.map_structure(lambda x: tf.reshape(x, [parts, -1, *x.shape[1:]]), batch)

        def add_part(index: tf.Tensor, total: Any) -> tuple[tf.Tensor, Any]:
            part = tf.nest.map_structure(lambda x: x[index], stacked)
            result = self._algorithm_1(part, self._seed_for_part(index))
            return index + 1, tf.nest.map_structure(lambda a, b: a + b / parts, total, result)

        names = ("class_loss", "box_loss", *(_ATTACK_LOGS if self.attack else ()))
        zeros = [tf.zeros(w.shape) for w in self.trainable_weights], dict.fromkeys(names, 0.0)
        return tf.while_loop(
            lambda index, _: index < parts, add_part, (0, zeros), parallel_iterations=1
        )[1]

    def _count_parts(self, batch_size: int | None) -> int:
        if self.micro_batch_size is None:
            return 1
        if batch_size is None:
            raise UserError("Micro-batches need a fixed batch size: use drop_remainder=True.")
        sizes = range(1, self.micro_batch_size + 1)
        return batch_size // max(size for size in sizes if batch_size % size == 0)

    def _algorithm_1(self, batch: Batch, seed: tf.Tensor) -> tuple[Gradients, Logs]:
        images, targets = batch
        logs: Logs = {}
        passes = {"": (MAIN, images)}
        if self.attack:
            result = self.attack(self.network, self.detection_loss, images, targets, seed)
            passes = {"adversarial_": (ADVERSARIAL, result.images), **passes}
            logs["class_attack_wins"] = tf.reduce_mean(tf.cast(result.class_wins, tf.float32))
            logs["box_attack_wins"] = 1 - logs["class_attack_wins"]
            logs["attack_loss_rise"] = _relative_rise(result.loss_before, result.loss_after)

        weights = self.trainable_weights
        terms: list[list[tf.Tensor]] = [[] for _ in weights]
        for prefix, (branch, inputs) in passes.items():
            inputs = after(terms, inputs)
            with tf.GradientTape() as tape, norm_mode(branch, step=self._step()):
                losses = self.detection_loss(self.network(inputs, training=True), targets)
                class_loss, box_loss = (tf.reduce_sum(loss) for loss in losses)
                total = class_loss + box_loss
            logs |= {f"{prefix}class_loss": class_loss, f"{prefix}box_loss": box_loss}
            for term, gradient in zip(terms, tape.gradient(total, weights), strict=True):
                if gradient is not None:  # a pass reaches only one branch's gamma and beta
                    term.append(gradient)
        gradients = [
            sum(term[1:], term[0]) if term else tf.zeros(weight.shape)
            for term, weight in zip(terms, weights, strict=True)
        ]
        return gradients, logs

    def _step(self) -> tf.Tensor:
        return tf.cast(self.optimizer.iterations, tf.int32)

    def _seed_for_part(self, part: int | tf.Tensor) -> tf.Tensor:
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        seed = tf.random.fold_in(tf.stack([self.seed, self._step()]), replica)
        return tf.random.fold_in(seed, part)

    def _track(self, logs: Logs) -> Logs:
        trackers = [tracker for tracker in self.trackers if tracker.name in logs]
        for tracker in trackers:
            tracker.update_state(logs[tracker.name])
        return {tracker.name: tracker.result() for tracker in trackers}


def _without_sample_weight(data: Batch) -> Batch:
    images, targets, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if targets is None or sample_weight is not None:
        raise UserError("DetAdvProp takes batches of (images, targets), with no sample weights.")
    return images, targets


def _relative_rise(before: tf.Tensor, now: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(tf.reduce_sum(now - before), tf.reduce_sum(before))


def _clip(gradients: Gradients, limit: float, then_scale: float) -> tuple[Gradients, tf.Tensor]:
    """Clips each norm and then the joint one, in one multiplication. Also returns the raw norm."""
    norms = tf.sqrt(2 * tf.stack([tf.nn.l2_loss(gradient) for gradient in gradients]))
    scales = limit / tf.maximum(norms, limit)
    scales *= then_scale * limit / tf.maximum(tf.norm(norms * scales), limit)
    clipped = [g * scale for g, scale in zip(gradients, tf.unstack(scales), strict=True)]
    return clipped, tf.norm(norms)

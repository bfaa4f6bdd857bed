"""Runs a method's gradients over replicas and micro-batches, and applies them."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust import distributed
from keras_advrobust.attacks.lost_gradients import watching_gradients
from keras_advrobust.layers import draws, fused, stateless
from keras_advrobust.layers.nesting import all_layers
from keras_advrobust.layers.precision import uses_float16
from keras_advrobust.layers.recomputation import recomputing
from keras_advrobust.layers.split_batch_norm import is_synchronized, moving_statistics
from keras_advrobust.runtime import without_graph_optimizer
from keras_advrobust.settings import require_count
from keras_advrobust.step.clipping import clip
from keras_advrobust.step.micro_batches import sum_over_parts
from keras_advrobust.step.replica_xla import ReplicaXla, can_synchronize

Gradients = list[tf.Tensor]
Logs = dict[str, tf.Tensor]

LOST_GRADIENTS = "lost_attack_gradients"


def wants_xla(jit_compile: bool | str) -> bool:
    return fused.has_accelerator() if jit_compile == "auto" else bool(jit_compile)


class TrainingStep(keras.Model):
    """Wraps a built network and trains it in place. A method defines `compute_gradients`.

    Args:
        network: The model to save afterwards.
        seed: With the step and a sample's place in the global batch, decides every random draw.
        clip_norm: Limits each gradient's norm, and then their joint norm.
    """

    def __init__(
        self, network: keras.Model, *, seed: int = 0, clip_norm: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.network = network
        self.seed = seed
        self.clip_norm = clip_norm
        self.micro_batch_size: int | None = None
        self.recompute = False
        self.trackers: list[keras.Metric] = []
        self._lost_gradients = keras.metrics.Mean(name=LOST_GRADIENTS)
        self._replica_xla: ReplicaXla | None = None
        self.built = True

    def compute_gradients(self, data: Any) -> tuple[Gradients, Logs]:
        """The global batch's unclipped gradients for `trainable_weights`, and figures by tracker.

        It updates this replica's BatchNorm statistics.
        """
        raise NotImplementedError

    def compile(
        self,
        optimizer: str | keras.Optimizer = "adam",
        *,
        micro_batch_size: int | None = None,
        recompute: bool = False,
        synchronized_batch_norm: bool = False,
        jit_compile: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        """Sets how the step runs. A float16 network gets loss scaling.

        Args:
            micro_batch_size: Splits each replica's batch into nearly equal parts of at most this
                size, whose gradients are added. Each part has its own batch statistics.
            recompute: Keep only the input of each `recomputed` block for the backward pass.
            synchronized_batch_norm: Take batch statistics over all replicas. Turns XLA off on
                several hosts, and for Keras's own BatchNormalization.
            jit_compile: "auto" uses XLA on an accelerator.
        """
        if micro_batch_size is not None:
            require_count("MICRO_BATCH_SIZE", micro_batch_size)
        self.micro_batch_size, self.recompute = micro_batch_size, recompute
        for layer in all_layers(self.network):
            if synchronized_batch_norm and hasattr(layer, "synchronized"):
                layer.synchronized = True
        strategy = self.distribute_strategy
        use_xla = wants_xla(jit_compile)
        use_xla &= not isinstance(strategy, tf.distribute.TPUStrategy)  # which compiles by itself
        is_alone = strategy.num_replicas_in_sync == 1
        with strategy.scope():
            optimizer = keras.optimizers.get(optimizer)
            is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
            if uses_float16(self.network) and not is_scaled:
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
            super().compile(optimizer, jit_compile=use_xla and is_alone, **kwargs)
            if not self.optimizer.built:
                self.optimizer.build(self.trainable_weights)
            self._replica_xla, exchanges = None, is_synchronized(self.network)
            if use_xla and not is_alone and (not exchanges or can_synchronize(self.network)):
                counters = [variable for variable in self.optimizer.variables if variable.ndim == 0]
                self._replica_xla = ReplicaXla([*self.variables, *counters], exchanges)

    @property
    def metrics(self) -> list[keras.Metric]:
        # Keras would add a second "loss" on compiling.
        return [*self.trackers, *([self._lost_gradients] if self._scales_loss else [])]

    @property
    def uses_xla(self) -> bool:
        return bool(self.jit_compile) or self._replica_xla is not None

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            super().make_train_function(force=True)
            step = without_graph_optimizer(self.train_function)
            self.train_function: Callable[[Any], Logs] = lambda data: self.check_logs(step(data))

    def check_logs(self, logs: Logs) -> Logs:
        """Sees the result of each step of `fit` outside the graph, where it can raise an error."""
        return logs

    def train_step(self, data: Any) -> Logs:
        gradients, logs = self.compute_gradients(data)
        self._average_statistics()
        # Keras's optimizers sum over the replicas again, and all divide by the loss scale.
        inner = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        sums_again = not getattr(inner, "takes_summed_gradients", False)
        copies = distributed.replica_count() if sums_again else 1
        factor = self.loss_scale() / copies
        if self.clip_norm is not None:
            gradients, logs["gradient_norm"] = clip(gradients, self.clip_norm, factor)
        elif self._scales_loss or copies > 1:
            gradients = [gradient * factor for gradient in gradients]
        self.optimizer.apply(gradients, self.trainable_weights)
        return self.track(logs)

    def sum_over_batch(
        self, method: Callable[..., tuple[Gradients, Logs]], batch: Any, *constants: tf.Tensor
    ) -> tuple[Gradients, Logs]:
        """Sums `method(part, *constants)` over the micro-batches of all replicas.

        `method` is one of this object's, and returns gradients of a loss times `loss_scale`.
        """

        def one_part(part: Any, *constants: tf.Tensor) -> tuple[Gradients, Logs]:
            with fused.fast_gradients(), recomputing(self.recompute):
                if not self._scales_loss:
                    return method(part, *constants)
                with watching_gradients() as counts:
                    gradients, logs = method(part, *constants)
                return gradients, logs | {LOST_GRADIENTS: tf.add_n(counts)}

        def run(part: Any) -> tuple[Gradients, Logs]:
            if self._replica_xla is None:
                return one_part(part, *constants)
            return self._replica_xla(method.__name__, one_part, part, *constants)

        unrolled = is_synchronized(self.network)
        sums = sum_over_parts(run, batch, self.micro_batch_size, unrolled)
        gradients, logs = distributed.total(sums)
        if self._scales_loss:
            gradients = [gradient / self.loss_scale() for gradient in gradients]
            logs[LOST_GRADIENTS] = tf.math.divide_no_nan(*tf.unstack(logs[LOST_GRADIENTS]))
        return gradients, logs

    def loss_scale(self) -> float | tf.Tensor:
        """What to multiply a loss by so that its float16 gradients do not underflow."""
        return self.optimizer.scale_loss(tf.constant(1.0)) if self._scales_loss else 1.0

    def steps_taken(self) -> tf.Tensor:
        return tf.cast(self.optimizer.iterations, tf.int32)

    def sample_seeds(self, images: tf.Tensor) -> tf.Tensor:
        """Seeds [B, 2] for `draws`, for this replica's whole batch at this step."""
        size = keras.ops.shape(images)[0]
        indices = distributed.first_sample(size) + tf.range(size)
        return draws.sample_seeds(self.seed, self.steps_taken(), indices)

    def track(self, logs: Logs) -> Logs:
        """Feeds the trackers that `logs` names, and returns their running values."""
        trackers = [tracker for tracker in self.metrics if tracker.name in logs]
        for tracker in trackers:
            tracker.update_state(logs[tracker.name])
        return {tracker.name: tracker.result() for tracker in trackers}

    @property
    def _scales_loss(self) -> bool:
        return isinstance(getattr(self, "optimizer", None), keras.optimizers.LossScaleOptimizer)

    def _average_statistics(self) -> None:
        """Keeps the replicas' moving statistics equal, so that any one copy can be saved."""
        count, variables = distributed.replica_count(), moving_statistics(self.network)
        if count > 1 and variables and not is_synchronized(self.network):
            sums = distributed.total(stateless.read(variables))
            for variable, summed in zip(variables, sums, strict=True):
                variable.assign(summed / count)

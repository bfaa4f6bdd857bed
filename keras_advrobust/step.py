"""The base class of every training method.

It accumulates a method's gradients over micro-batches and replicas, and then clips and applies
them. It also decides how the step is compiled with XLA.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust import distributed
from keras_advrobust.attacks.signed_gradient import track_lost_gradients
from keras_advrobust.distributed import replicas
from keras_advrobust.errors import UserError
from keras_advrobust.layers import fused, rng, stateless
from keras_advrobust.layers.precision import uses_float16
from keras_advrobust.layers.recomputation import recomputing
from keras_advrobust.layers.split_batch_norm import (
    SplitBatchNormalization,
    is_synchronized,
    moving_statistics,
)
from keras_advrobust.utils.private_api import all_layers
from keras_advrobust.utils.runtime import with_dependencies, without_graph_optimizer
from keras_advrobust.utils.validation import require_count

Gradients = list[tf.Tensor]
Logs = dict[str, tf.Tensor]

LOST_GRADIENTS = "lost_attack_gradients"


class TrainingStep(keras.Model):
    """Wraps a built network and trains it in place. A subclass defines `compute_gradients`.

    Args:
        network: The model to train, and to save afterwards.
        seed: With the step and a sample's index in the global batch, determines every random value.
        clip_norm: Clips each gradient's norm, and then their global norm.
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
        self._replica_xla: _ReplicaXla | None = None
        self.built = True

    def compute_gradients(self, data: Any) -> tuple[Gradients, Logs]:
        """Returns the global batch's unclipped gradients for `trainable_weights`, and metrics.

        Metrics are keyed by the names of `trackers`. It updates this replica's moving statistics.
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
            optimizer: A Keras optimizer, or its name.
            micro_batch_size: Gradient accumulation: splits each replica's batch into nearly equal
                parts of at most this size. Each part has its own batch statistics.
            recompute: Gradient checkpointing: keeps only the input of each `recomputed` block.
            synchronized_batch_norm: Takes batch statistics over all replicas. It turns XLA off on
                several hosts, and for Keras's own BatchNormalization.
            jit_compile: Whether to use XLA. "auto" uses it on an accelerator.
        """
        if micro_batch_size is not None:
            require_count("`micro_batch_size`", micro_batch_size)
        self.micro_batch_size, self.recompute = micro_batch_size, recompute
        for layer in all_layers(self.network):
            if synchronized_batch_norm and hasattr(layer, "synchronized"):
                layer.synchronized = True
        strategy = self.distribute_strategy
        use_xla = wants_xla(jit_compile)
        use_xla &= not isinstance(strategy, tf.distribute.TPUStrategy)  # a TPU always uses XLA
        is_single = strategy.num_replicas_in_sync == 1
        with strategy.scope():
            optimizer = keras.optimizers.get(optimizer)
            is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
            if uses_float16(self.network) and not is_scaled:
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
            super().compile(optimizer, jit_compile=use_xla and is_single, **kwargs)
            if not self.optimizer.built:
                self.optimizer.build(self.trainable_weights)
            self._replica_xla, synchronized = None, is_synchronized(self.network)
            if use_xla and not is_single and (not synchronized or can_synchronize(self.network)):
                counters = [variable for variable in self.optimizer.variables if variable.ndim == 0]
                self._replica_xla = _ReplicaXla([*self.variables, *counters], synchronized)

    @property
    def metrics(self) -> list[keras.Metric]:
        # Keras's own list would gain a second "loss" in `compile`.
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
        """Receives the logs of each step of `fit` outside the graph, so it can raise an error."""
        return logs

    def train_step(self, data: Any) -> Logs:
        gradients, logs = self.compute_gradients(data)
        self._average_statistics()
        # Keras's optimizers sum over the replicas again, and divide by the loss scale. Undo both.
        inner = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        sums_again = not getattr(inner, "takes_summed_gradients", False)
        copies = distributed.replica_count() if sums_again else 1
        factor = self.loss_scale() / copies
        if self.clip_norm is not None:
            gradients, logs["gradient_norm"] = _clip_gradients(gradients, self.clip_norm, factor)
        elif self._scales_loss or copies > 1:
            gradients = [gradient * factor for gradient in gradients]
        self.optimizer.apply(gradients, self.trainable_weights)
        return self.track(logs)

    def sum_over_batch(
        self, method: Callable[..., tuple[Gradients, Logs]], batch: Any, *constants: tf.Tensor
    ) -> tuple[Gradients, Logs]:
        """Sums `method(micro_batch, *constants)` over the micro-batches of all replicas.

        `method` is a bound method that returns logs and the gradients of a loss times `loss_scale`.
        """

        def micro_batch_step(part: Any, *constants: tf.Tensor) -> tuple[Gradients, Logs]:
            with fused.fast_gradients(), recomputing(self.recompute):
                if not self._scales_loss:
                    return method(part, *constants)
                with track_lost_gradients() as counts:
                    gradients, logs = method(part, *constants)
                return gradients, logs | {LOST_GRADIENTS: tf.add_n(counts)}

        def run(part: Any) -> tuple[Gradients, Logs]:
            if self._replica_xla is None:
                return micro_batch_step(part, *constants)
            return self._replica_xla(method.__name__, micro_batch_step, part, *constants)

        unrolled = is_synchronized(self.network)
        sums = sum_over_micro_batches(run, batch, self.micro_batch_size, unrolled)
        gradients, logs = distributed.all_reduce_sum(sums)
        if self._scales_loss:
            gradients = [gradient / self.loss_scale() for gradient in gradients]
            logs[LOST_GRADIENTS] = tf.math.divide_no_nan(*tf.unstack(logs[LOST_GRADIENTS]))
        return gradients, logs

    def loss_scale(self) -> float | tf.Tensor:
        """The factor for a loss that keeps its float16 gradients from underflowing."""
        return self.optimizer.scale_loss(tf.constant(1.0)) if self._scales_loss else 1.0

    def steps_taken(self) -> tf.Tensor:
        return tf.cast(self.optimizer.iterations, tf.int32)

    def sample_seeds(self, images: tf.Tensor) -> tf.Tensor:
        """Returns seeds [B, 2] for `layers.rng`, for this replica's whole batch at this step."""
        size = keras.ops.shape(images)[0]
        indices = distributed.first_sample(size) + tf.range(size)
        return rng.sample_seeds(self.seed, self.steps_taken(), indices)

    def track(self, logs: Logs) -> Logs:
        """Updates the metrics that `logs` names, and returns their running values."""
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
            sums = distributed.all_reduce_sum(stateless.read(variables))
            for variable, summed in zip(variables, sums, strict=True):
                variable.assign(summed / count)


def _clip_gradients(
    gradients: list[tf.Tensor], limit: float, factor: float | tf.Tensor
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Clips and multiplies by `factor` in one pass. Also returns the global norm, 0 on overflow."""
    norms = tf.sqrt(2 * tf.stack([tf.nn.l2_loss(gradient) for gradient in gradients]))
    scales = limit / tf.maximum(norms, limit)
    scales *= factor * limit / tf.maximum(tf.norm(norms * scales), limit)
    clipped = [g * scale for g, scale in zip(gradients, tf.unstack(scales), strict=True)]
    norm = tf.norm(norms)
    return clipped, tf.where(tf.math.is_finite(norm), norm, 0.0)


def sum_over_micro_batches(
    function: Callable[[Any], Any], batch: Any, max_size: int | None, unrolled: bool = False
) -> Any:
    """Sums `function` over micro-batches of a nest of [B, ...], with one in memory at a time.

    `unrolled` traces each separately, which a function with collective operations needs.
    """
    if max_size is None:
        return function(batch)
    batch_size = tf.nest.flatten(batch)[0].shape[0]
    if batch_size is None:
        raise UserError("Micro-batches need a fixed batch size: use drop_remainder=True.")
    sizes = micro_batch_sizes(batch_size, max_size)
    count = sizes.count(sizes[0])
    if count == len(sizes):
        return _sum_equal_parts(function, batch, count, unrolled)
    larger = tf.nest.map_structure(lambda x: x[: count * sizes[0]], batch)
    smaller = tf.nest.map_structure(lambda x: x[count * sizes[0] :], batch)
    total = _sum_equal_parts(function, larger, count, unrolled)
    smaller = with_dependencies(total, smaller)
    rest = _sum_equal_parts(function, smaller, len(sizes) - count, unrolled)
    return tf.nest.map_structure(tf.add, total, rest)


def micro_batch_sizes(batch_size: int, max_size: int | None) -> list[int]:
    """Returns micro-batch sizes of at most `max_size` that differ by at most 1, largest first.

    A second size costs a second trace, so equal sizes are preferred if over half of `max_size`.
    """
    if max_size is None or batch_size <= max_size:
        return [batch_size]
    equal = max(size for size in range(1, max_size + 1) if batch_size % size == 0)
    count = batch_size // equal if 2 * equal > max_size else math.ceil(batch_size / max_size)
    size, extra = divmod(batch_size, count)
    return [size + 1] * extra + [size] * (count - extra)


def _sum_equal_parts(function: Callable[[Any], Any], batch: Any, count: int, unrolled: bool) -> Any:
    if count == 1:
        return function(batch)
    parts = tf.nest.map_structure(lambda x: tf.reshape(x, [count, -1, *x.shape[1:]]), batch)

    def part(index: int | tf.Tensor) -> Any:
        return tf.nest.map_structure(lambda x: x[index], parts)

    if unrolled or tf.executing_eagerly():
        total = function(part(0))
        for index in range(1, count):
            result = function(with_dependencies(total, part(index)))
            total = tf.nest.map_structure(tf.add, total, result)
        return total

    # Tracing it first gives the shapes of the sums.
    traced = tf.function(function, autograph=False).get_concrete_function(part(0))
    zeros = tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), traced.structured_outputs)

    def accumulate(index: tf.Tensor, total: Any) -> tuple[tf.Tensor, Any]:
        return index + 1, tf.nest.map_structure(tf.add, total, traced(part(index)))

    return tf.while_loop(lambda i, _: i < count, accumulate, (0, zeros), parallel_iterations=1)[1]


def wants_xla(jit_compile: bool | str) -> bool:
    return fused.has_accelerator() if jit_compile == "auto" else bool(jit_compile)


class _ReplicaXla:
    """Compiles functions with XLA for mirrored replicas, where they cannot capture variables.

    The values of `variables` become arguments, so one trace serves every replica. Build it in the
    strategy's scope. `synchronized` allows all-reduces in them, and needs `can_synchronize`.
    """

    def __init__(self, variables: Sequence[keras.Variable], synchronized: bool = False) -> None:
        self._variables = variables
        self._token = tf.Variable(0.0, trainable=False) if synchronized else None
        self._traces: dict[tuple, Callable[..., Any]] = {}

    def __call__(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function`. Its trace is cached under `name` and the arguments' shapes."""

        def pure(values: list[tf.Tensor], arguments: Any, xla: Any) -> Any:
            # Without `tf.device(None)`, it would be pinned to the replica that traced it.
            with tf.device(None), replicas.xla_replica_scope(xla):
                return stateless.call_with(self._variables, values, lambda: function(*arguments))

        values, xla = stateless.read(self._variables), None
        if self._token is not None:
            xla = replicas.XlaReplicaContext(replicas.replica_id(), self._token.handle)
        key = name, *((tuple(x.shape), x.dtype) for x in tf.nest.flatten(arguments))
        if key not in self._traces:
            compiled = tf.function(pure, jit_compile=True, autograph=False)
            self._traces[key] = compiled.get_concrete_function(values, arguments, xla)
        result, updates = self._traces[key](values, arguments, xla)
        stateless.assign(self._variables, updates)
        return result


def can_synchronize(network: keras.Layer) -> bool:
    """Whether the network's BatchNorm can be synchronised inside XLA, on the strategy in scope."""
    norms = [layer for layer in all_layers(network) if hasattr(layer, "synchronized")]
    if not all(isinstance(norm, SplitBatchNormalization) for norm in norms):
        return False  # Keras's own all-reduces are tied to the replica that traced them
    strategy = tf.distribute.get_strategy()
    return _is_one_host_of_gpus(strategy) and _xla_all_reduce_works(strategy)


def _is_one_host_of_gpus(strategy: tf.distribute.Strategy) -> bool:
    """XLA's all-reduce uses NCCL, which does not support virtual GPUs.

    Several hosts autotune their programs separately, and might order the all-reduces differently.
    """
    kinds = {
        tf.DeviceSpec.from_string(name).device_type for name in strategy.extended.worker_devices
    }
    logical, physical = tf.config.list_logical_devices("GPU"), tf.config.get_visible_devices("GPU")
    is_mirrored = isinstance(strategy, tf.distribute.MirroredStrategy)
    return is_mirrored and kinds == {"GPU"} and len(logical) == len(physical)


@functools.cache
def _xla_all_reduce_works(strategy: tf.distribute.Strategy) -> bool:
    """Tries one all-reduce under XLA, so that a host on which it fails trains without XLA."""
    compiled, count = _ReplicaXla([], synchronized=True), strategy.num_replicas_in_sync

    def on_replica() -> tf.Tensor:
        return compiled("trial", replicas.all_gather, tf.cast(replicas.replica_id(), tf.float32))

    try:
        results = tf.function(lambda: strategy.run(on_replica), autograph=False)()
        gathered = [each.numpy().tolist() for each in strategy.experimental_local_results(results)]
    except tf.errors.OpError:
        return False
    return gathered == [list(range(count))] * count

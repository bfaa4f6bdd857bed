"""Runs a method's gradients over replicas and micro-batches, and applies them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust import distributed
from keras_advrobust.attacks.signed_gradient import watching_gradients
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
from keras_advrobust.utils.runtime import after, without_graph_optimizer
from keras_advrobust.utils.validation import require_count


def clip(
    gradients: list[tf.Tensor], limit: float, factor: float | tf.Tensor
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Clips and multiplies by `factor` in one pass. Also returns the norm, or 0 on overflow."""
    norms = tf.sqrt(2 * tf.stack([tf.nn.l2_loss(gradient) for gradient in gradients]))
    scales = limit / tf.maximum(norms, limit)
    scales *= factor * limit / tf.maximum(tf.norm(norms * scales), limit)
    clipped = [g * scale for g, scale in zip(gradients, tf.unstack(scales), strict=True)]
    norm = tf.norm(norms)
    return clipped, tf.where(tf.math.is_finite(norm), norm, 0.0)


def sum_over_parts(
    function: Callable[[Any], Any], batch: Any, largest: int | None, unrolled: bool = False
) -> Any:
    """Splits a nest of [B, ...] into `part_sizes`, and sums the results.

    `unrolled` traces each part apart, which a function that talks to other replicas needs.
    """
    if largest is None:
        return function(batch)
    batch_size = tf.nest.flatten(batch)[0].shape[0]
    if batch_size is None:
        raise UserError("Micro-batches need a fixed batch size: use drop_remainder=True.")
    sizes = part_sizes(batch_size, largest)
    count = sizes.count(sizes[0])
    if count == len(sizes):
        return _sum_over_equal_parts(function, batch, count, unrolled)
    larger = tf.nest.map_structure(lambda x: x[: count * sizes[0]], batch)
    smaller = tf.nest.map_structure(lambda x: x[count * sizes[0] :], batch)
    total = _sum_over_equal_parts(function, larger, count, unrolled)
    rest = _sum_over_equal_parts(function, after(total, smaller), len(sizes) - count, unrolled)
    return tf.nest.map_structure(tf.add, total, rest)


def part_sizes(batch_size: int, largest: int | None) -> list[int]:
    """Sizes of at most `largest` that differ by at most 1, the larger ones first.

    A second size costs a second trace, so equal parts win if they are over half of `largest`.
    """
    if largest is None or batch_size <= largest:
        return [batch_size]
    equal = max(size for size in range(1, largest + 1) if batch_size % size == 0)
    count = batch_size // equal if 2 * equal > largest else math.ceil(batch_size / largest)
    size, extra = divmod(batch_size, count)
    return [size + 1] * extra + [size] * (count - extra)


def _sum_over_equal_parts(
    function: Callable[[Any], Any], batch: Any, count: int, unrolled: bool
) -> Any:
    if count == 1:
        return function(batch)
    parts = tf.nest.map_structure(lambda x: tf.reshape(x, [count, -1, *x.shape[1:]]), batch)

    def part(index: int | tf.Tensor) -> Any:
        return tf.nest.map_structure(lambda x: x[index], parts)

    if unrolled or tf.executing_eagerly():
        total = function(part(0))
        for index in range(1, count):
            total = tf.nest.map_structure(tf.add, total, function(after(total, part(index))))
        return total

    # Tracing it first tells the shapes of the sums.
    traced = tf.function(function, autograph=False).get_concrete_function(part(0))
    zeros = tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), traced.structured_outputs)

    def add_part(index: tf.Tensor, total: Any) -> tuple[tf.Tensor, Any]:
        return index + 1, tf.nest.map_structure(tf.add, total, traced(part(index)))

    return tf.while_loop(lambda i, _: i < count, add_part, (0, zeros), parallel_iterations=1)[1]


class ReplicaXla:
    """Compiles functions of `variables` without state. One trace serves every replica.

    Build it in the strategy's scope. With `exchanges`, which needs `can_synchronize`, the functions
    may sum over the replicas.
    """

    def __init__(self, variables: Sequence[keras.Variable], exchanges: bool = False) -> None:
        self._variables = variables
        self._token = tf.Variable(0.0, trainable=False) if exchanges else None
        self._traces: dict[tuple, Callable[..., Any]] = {}

    def __call__(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function`, or the one that had this name before."""

        def pure(values: list[tf.Tensor], arguments: Any, link: replicas.Link | None) -> Any:
            # Without `device`, it would stay on the replica that traced it.
            with tf.device(None), replicas.linked(link):
                return stateless.call_with(self._variables, values, lambda: function(*arguments))

        values, link = stateless.read(self._variables), None
        if self._token is not None:
            link = replicas.Link(replicas.replica_id(), self._token.handle)
        key = name, *((tuple(x.shape), x.dtype) for x in tf.nest.flatten(arguments))
        if key not in self._traces:
            compiled = tf.function(pure, jit_compile=True, autograph=False)
            self._traces[key] = compiled.get_concrete_function(values, arguments, link)
        result, updates = self._traces[key](values, arguments, link)
        stateless.assign(self._variables, updates)
        return result


def can_synchronize(network: keras.Layer) -> bool:
    """Whether the network's BatchNorm can be synchronised inside XLA, on the strategy in scope."""
    norms = [layer for layer in all_layers(network) if hasattr(layer, "synchronized")]
    if not all(isinstance(norm, SplitBatchNormalization) for norm in norms):
        return False  # Keras's exchanges are tied to the replica that traced them
    strategy = tf.distribute.get_strategy()
    return _is_one_host_of_gpus(strategy) and _passes_a_trial(strategy)


def _is_one_host_of_gpus(strategy: tf.distribute.Strategy) -> bool:
    """XLA exchanges through NCCL, which takes no virtual GPUs.

    Hosts tune their programs apart, and so might order the exchanges differently.
    """
    kinds = {
        tf.DeviceSpec.from_string(name).device_type for name in strategy.extended.worker_devices
    }
    are_whole = len(tf.config.list_logical_devices("GPU")) == len(
        tf.config.get_visible_devices("GPU")
    )
    return isinstance(strategy, tf.distribute.MirroredStrategy) and kinds == {"GPU"} and are_whole


@functools.cache
def _passes_a_trial(strategy: tf.distribute.Strategy) -> bool:
    """Tries one exchange, so that a host on which it fails trains without XLA."""
    compiled, count = ReplicaXla([], exchanges=True), strategy.num_replicas_in_sync

    def on_replica() -> tf.Tensor:
        return compiled("trial", replicas.stacked, tf.cast(replicas.replica_id(), tf.float32))

    try:
        results = tf.function(lambda: strategy.run(on_replica), autograph=False)()
        found = [each.numpy().tolist() for each in strategy.experimental_local_results(results)]
    except tf.errors.OpError:
        return False
    return found == [list(range(count))] * count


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
        gradients, logs = distributed.all_reduce_sum(sums)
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
        return rng.sample_seeds(self.seed, self.steps_taken(), indices)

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
            sums = distributed.all_reduce_sum(stateless.read(variables))
            for variable, summed in zip(variables, sums, strict=True):
                variable.assign(summed / count)

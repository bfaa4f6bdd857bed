"""XLA for mirrored replicas, where a compiled function cannot hold variables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.distributed import replicas
from keras_advrobust.layers import stateless
from keras_advrobust.layers.nesting import all_layers
from keras_advrobust.layers.split_batch_norm import SplitBatchNormalization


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

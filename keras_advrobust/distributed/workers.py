"""Multi-worker training: which process writes files, what each one reads, and how they agree."""

import functools
from collections.abc import Callable

import tensorflow as tf

from keras_advrobust.errors import UserError


def is_chief() -> bool:
    """Whether this process is the one that writes files, under the strategy in scope."""
    return not _is_multi_worker() or tf.distribute.get_strategy().extended.should_checkpoint


def gather_from_workers(value: int) -> set[int]:
    """Gathers `value` from every worker. It waits until all have called it, like a barrier."""
    if not _is_multi_worker():
        return {value}
    gather = _gather_function(tf.distribute.get_strategy())
    return set(gather(tf.constant([value], tf.int64)).numpy().tolist())


def worker_shard(
    samples: tf.data.Dataset, batch_size: int, context: tf.distribute.InputContext | None
) -> tuple[tf.data.Dataset, int]:
    """Returns this worker's shard of each global batch of `samples`, and a replica's batch size.

    In replica order, the shards make up the batch that a single device would get.
    """
    if context is None:
        return samples, batch_size
    replicas, workers = context.num_replicas_in_sync, context.num_input_pipelines
    if batch_size % replicas:
        raise UserError(
            f"`batch_size` ({batch_size}) must be a multiple of the {replicas} replicas."
        )
    if workers > 1:
        shard_size, worker = batch_size // workers, context.input_pipeline_id
        samples = samples.enumerate().filter(lambda i, _: i // shard_size % workers == worker)
        samples = samples.map(lambda _, sample: sample)
    return samples, batch_size // replicas


@functools.cache
def _gather_function(strategy: tf.distribute.Strategy) -> Callable[[tf.Tensor], tf.Tensor]:
    # Run eagerly, `gather` would trace a new graph at every call.
    return tf.function(
        lambda x: strategy.gather(strategy.run(tf.identity, (x,)), 0), autograph=False
    )


def _is_multi_worker() -> bool:
    strategy = tf.distribute.get_strategy()
    return tf.distribute.has_strategy() and strategy.extended.experimental_between_graph

"""The processes of a cluster: which one writes, what each reads, and how they agree."""

import functools
from collections.abc import Callable

import tensorflow as tf

from keras_advrobust.errors import UserError


def is_chief() -> bool:
    """Whether this process is the one that writes, under the strategy in scope."""
    return not _has_peers() or tf.distribute.get_strategy().extended.should_checkpoint


def from_each_worker(value: int) -> set[int]:
    """The values that the workers give. It waits until all have called it."""
    if not _has_peers():
        return {value}
    gather = _gatherer(tf.distribute.get_strategy())
    return set(gather(tf.constant([value], tf.int64)).numpy().tolist())


def worker_share(
    samples: tf.data.Dataset, batch_size: int, context: tf.distribute.InputContext | None
) -> tuple[tf.data.Dataset, int]:
    """This worker's part of each global batch of `samples`, and the size of a replica's batch.

    Replica by replica the parts make up the batch that one device would get.
    """
    if context is None:
        return samples, batch_size
    replicas, workers = context.num_replicas_in_sync, context.num_input_pipelines
    if batch_size % replicas:
        raise UserError(f"BATCH_SIZE ({batch_size}) must be a multiple of the {replicas} replicas.")
    if workers > 1:
        share, ours = batch_size // workers, context.input_pipeline_id
        samples = samples.enumerate().filter(lambda index, _: index // share % workers == ours)
        samples = samples.map(lambda _, sample: sample)
    return samples, batch_size // replicas


@functools.cache
def _gatherer(strategy: tf.distribute.Strategy) -> Callable[[tf.Tensor], tf.Tensor]:
    # Run eagerly, `gather` would trace a new graph at every call.
    return tf.function(
        lambda x: strategy.gather(strategy.run(tf.identity, (x,)), 0), autograph=False
    )


def _has_peers() -> bool:
    strategy = tf.distribute.get_strategy()
    return tf.distribute.has_strategy() and strategy.extended.experimental_between_graph

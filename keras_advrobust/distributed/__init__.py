"""Helpers on top of tf.distribute, for training and evaluation."""

from keras_advrobust.distributed.replicas import (
    all_reduce_sum,
    first_sample,
    global_size,
    replica_count,
    run_distributed,
)
from keras_advrobust.distributed.workers import gather_from_workers, is_chief, worker_shard

__all__ = [
    "all_reduce_sum",
    "first_sample",
    "gather_from_workers",
    "global_size",
    "is_chief",
    "replica_count",
    "run_distributed",
    "worker_shard",
]

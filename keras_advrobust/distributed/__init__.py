"""Helpers on top of tf.distribute, for training and evaluation."""

from keras_advrobust.distributed.replicas import (
    all_reduce_sum,
    first_sample,
    global_size,
    replica_count,
    run_distributed,
)
from keras_advrobust.distributed.workers import from_each_worker, is_chief, worker_share

__all__ = [
    "all_reduce_sum",
    "first_sample",
    "from_each_worker",
    "global_size",
    "is_chief",
    "replica_count",
    "run_distributed",
    "worker_share",
]

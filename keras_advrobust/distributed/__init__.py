"""What training and evaluation need of tf.distribute."""

from keras_advrobust.distributed.replicas import first_sample, global_size, replica_count, total
from keras_advrobust.distributed.spreading import spread
from keras_advrobust.distributed.workers import from_each_worker, is_chief, worker_share

__all__ = [
    "first_sample",
    "from_each_worker",
    "global_size",
    "is_chief",
    "replica_count",
    "spread",
    "total",
    "worker_share",
]

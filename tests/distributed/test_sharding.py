import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.distributed import run_distributed, worker_shard
from keras_advrobust.errors import UserError


@pytest.mark.parametrize("size", [1, 4, 7])
def test_run_distributed_returns_each_row_once(two_replicas, size):
    def function(values, factor):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return {"scaled": values * factor, "large": values > 2, "by": 0 * values + replica}

    with two_replicas.scope():
        result = run_distributed(function)(tf.range(size), 3)
    np.testing.assert_array_equal(result["scaled"], 3 * np.arange(size))
    np.testing.assert_array_equal(result["large"], np.arange(size) > 2)
    np.testing.assert_array_equal(result["by"], np.arange(size) >= (size + 1) // 2)


def test_the_workers_shards_make_up_each_global_batch_in_order():
    def replica_batches(worker):
        context = tf.distribute.InputContext(3, worker, num_replicas_in_sync=6)
        samples, size = worker_shard(tf.data.Dataset.range(24), 12, context)
        return np.stack(list(samples.batch(size))).reshape(2, 2, 2)  # step, replica, sample

    steps = np.stack([replica_batches(worker) for worker in range(3)], axis=1)
    np.testing.assert_array_equal(steps.ravel(), range(24))


def test_a_batch_that_does_not_divide_is_refused():
    with pytest.raises(UserError, match="multiple of the 4 replicas"):
        worker_shard(tf.data.Dataset.range(9), 6, tf.distribute.InputContext(1, 0, 4))

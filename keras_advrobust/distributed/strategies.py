"""Creates a tf.distribute strategy by name."""

import json
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_advrobust.errors import UserError

_TPU_BUILD = "A TPU needs TensorFlow's TPU build, which `make install-tpu` installs on a TPU VM."


def make_strategy(
    strategy: str = "auto", tpu: str = "local", batch_size: Callable[[], Any] = lambda: None
) -> tf.distribute.Strategy:
    """Returns the strategy. Call it before any other use of TensorFlow, or workers cannot connect.

    Args:
        strategy: "one_device", "mirrored", "multi_worker_mirrored" or "tpu". "auto" uses the
            workers in TF_CONFIG if there are several, or else the local GPUs, but never a TPU.
        tpu: A TPU's name or address, or "local" on a TPU VM.
        batch_size: Returns the global batch size, if there is one. "auto" then uses the largest
            number of GPUs that divides it.
    """
    gpus = tf.config.get_visible_devices("GPU")
    if strategy == "auto" and _worker_count() > 1:
        strategy = "multi_worker_mirrored"
    elif strategy == "auto":
        if len(gpus) > 1 and isinstance(size := batch_size(), int):
            count = max(n for n in range(1, len(gpus) + 1) if size % n == 0)
            if count < len(gpus):
                gpus = gpus[:count]
                tf.config.set_visible_devices(gpus, "GPU")
        strategy = "mirrored" if len(gpus) > 1 else "one_device"
    if strategy == "one_device":
        if len(gpus) > 1:  # otherwise TensorFlow would reserve memory on all of them
            tf.config.set_visible_devices(gpus[0], "GPU")
        return tf.distribute.get_strategy()
    if strategy == "multi_worker_mirrored" and not _worker_count():
        raise UserError('`strategy="multi_worker_mirrored"` needs the cluster in TF_CONFIG.')

    from official.common import distribute_utils  # takes seconds to import

    all_reduce = "nccl" if gpus and strategy == "multi_worker_mirrored" else None
    try:
        return distribute_utils.get_distribution_strategy(
            strategy, len(gpus), all_reduce, tpu_address=tpu
        )
    except (ValueError, ImportError, tf.errors.OpError) as error:
        reason = getattr(error, "message", str(error)).strip().splitlines()[0]
        if strategy == "tpu":
            reason = reason.partition(" used by ")[0]  # drops a long list of node attributes
            reason = f"{reason.rstrip('. ')}. {_TPU_BUILD}"
        raise UserError(f'`strategy="{strategy}"` cannot start: {reason}') from error


def _worker_count() -> int:
    try:
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        return len(cluster.get("chief", [])) + len(cluster.get("worker", []))
    except (ValueError, AttributeError) as error:
        raise UserError(f"TF_CONFIG is not a JSON object with a cluster: {error}.") from error

"""Chooses a strategy by name."""

import json
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_advrobust.errors import UserError

_TPU_BUILD = "A TPU needs TensorFlow's TPU build, which `make install-tpu` installs on a TPU VM."


def make_strategy(
    name: str = "auto", tpu: str = "local", batch_size: Callable[[], Any] = lambda: None
) -> tf.distribute.Strategy:
    """Call it before any other use of TensorFlow, or several workers cannot connect.

    Args:
        name: "one_device", "mirrored", "multi_worker_mirrored" or "tpu". "auto" takes the workers
            in TF_CONFIG if there are several, or else the local GPUs. It never looks for a TPU.
        tpu: A TPU's name or address, or "local" on a TPU VM.
        batch_size: Gives the global batch, if there is one. "auto" then takes the most GPUs that
            can share it equally.
    """
    gpus = tf.config.get_visible_devices("GPU")
    if name == "auto" and _worker_count() > 1:
        name = "multi_worker_mirrored"
    elif name == "auto":
        if len(gpus) > 1 and isinstance(size := batch_size(), int):
            count = max(n for n in range(1, len(gpus) + 1) if size % n == 0)
            if count < len(gpus):
                gpus = gpus[:count]
                tf.config.set_visible_devices(gpus, "GPU")
        name = "mirrored" if len(gpus) > 1 else "one_device"
    if name == "one_device":
        if len(gpus) > 1:  # or TensorFlow would take memory on all
            tf.config.set_visible_devices(gpus[0], "GPU")
        return tf.distribute.get_strategy()
    if name == "multi_worker_mirrored" and not _worker_count():
        raise UserError("--strategy=multi_worker_mirrored needs the cluster in TF_CONFIG.")

    from official.common import distribute_utils  # takes seconds to import

    all_reduce = "nccl" if gpus and name == "multi_worker_mirrored" else None
    try:
        return distribute_utils.get_distribution_strategy(
            name, len(gpus), all_reduce, tpu_address=tpu
        )
    except (ValueError, ImportError, tf.errors.OpError) as error:
        reason = getattr(error, "message", str(error)).strip().splitlines()[0]
        if name == "tpu":
            reason = reason.partition(" used by ")[0]  # a long list of the node's attributes
            reason = f"{reason.rstrip('. ')}. {_TPU_BUILD}"
        raise UserError(f"--strategy={name} cannot start: {reason}") from error


def _worker_count() -> int:
    try:
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        return len(cluster.get("chief", [])) + len(cluster.get("worker", []))
    except (ValueError, AttributeError) as error:
        raise UserError(f"TF_CONFIG is not a JSON object with a cluster: {error}.") from error

import os
from pathlib import Path

import hypothesis
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import tensorflow as tf

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=30, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")

# Tests run on the CPU, split in two so that they can use two replicas.
tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def two_replicas():
    """One strategy serves all tests: a second would reuse the first one's collective keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference outputs."""
    if "ADVROBUST_SHARED" not in os.environ:
        pytest.skip("ADVROBUST_SHARED is not set")
    return Path(os.environ["ADVROBUST_SHARED"]).resolve()

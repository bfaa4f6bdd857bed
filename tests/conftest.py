import gc
import locale
import os
from pathlib import Path

import hypothesis
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The tests' time goes to tracing small graphs, two processes at once. Threads would only spin.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
gc.set_threshold(100_000)

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402
from tensorflow.python.util._pywrap_util_port import IsMklEnabled  # noqa: E402

from keras_advrobust.cli import evaluate, predict  # noqa: E402
from keras_advrobust.utils.runtime import use_graph_optimizer  # noqa: E402
from tests.smooth import smooth_networks_and_attacks  # noqa: E402

# A command in a process of its own must round as it does in this one.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = str(int(IsMklEnabled()))

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=30, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")

# Off, as in a training step, since it is slow. See `_commands_use_the_graph_optimizer`.
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
tf.debugging.disable_traceback_filtering()

# Tests run on the CPU, split in two so that they can use two replicas.
tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests go to one process, and so do all files that need the `trained` run."""
    shared_run = {item.path for item in items if "trained" in item.fixturenames}
    for item in items:
        group = (
            "trained" if item.path in shared_run else f"{item.path.parent.name}.{item.path.stem}"
        )
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture
def graph_optimizer():
    """For a test that compares the Python API with a command, whose rounding it must share."""
    with use_graph_optimizer(True):
        yield


@pytest.fixture(scope="session", autouse=True)
def _commands_use_the_graph_optimizer():
    """`evaluate` and `predict` run with TensorFlow's graph optimizer on, as they do for users."""
    with pytest.MonkeyPatch.context() as patch:
        for command in evaluate, predict:
            patch.setattr(command, "run", use_graph_optimizer(True)(command.run))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def _same_default_encoding(at_start=locale.setlocale(locale.LC_CTYPE)):  # noqa: B008
    """SimpleITK leaves the process in the ASCII "C" locale after writing DICOM with a position.

    Only tests write such files. Reading them, as the package does, leaves the locale alone.
    """
    yield
    locale.setlocale(locale.LC_CTYPE, at_start)


@pytest.fixture
def smooth():
    with smooth_networks_and_attacks():
        yield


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

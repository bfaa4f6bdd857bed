import keras
import numpy as np
import pytest

from keras_advrobust import step
from keras_advrobust.classification import CleanTraining
from keras_advrobust.errors import UserError
from keras_advrobust.layers import SplitBatchNormalization
from keras_advrobust.training import Execution
from keras_advrobust.utils.terminal import log
from tests.distributed.fake_gpus import install_gpus
from tests.training.toy_task import ToyTask, checkpointed, run_toy

SYNC_HINT = "set `synchronized_batch_norm=True`"


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level("INFO", log.name)
    return caplog


def report(batch_size, frozen_statistics=False, **settings):
    norm = SplitBatchNormalization(frozen_statistics=frozen_statistics)
    layers = [keras.Input((2, 2, 3)), norm, keras.layers.Flatten(), keras.layers.Dense(2)]
    model = CleanTraining(keras.Sequential(layers))
    execution = Execution(**settings).resolve(model.network, batch_size)
    execution.compile(model, keras.optimizers.SGD())
    execution.report(model, batch_size)


def test_small_replica_batches_synchronise_and_match_one_device(two_replicas, tmp_path, messages):
    def split_task():
        task = ToyTask(batch_norm=False)
        layers = [keras.Input((2, 2, 3)), SplitBatchNormalization(), *task.network.layers]
        task.network = task.predictor.network = keras.Sequential(layers)
        return task

    run_toy(tmp_path / "one", task=split_task())
    with two_replicas.scope():
        run_toy(tmp_path / "two", task=split_task())
    assert "CPU, in float32, without XLA. Each of 2 replicas takes 2 images" in messages.text
    assert "from 4 images, synchronised over the replicas." in messages.text
    found = checkpointed(tmp_path / "two")
    for name, value in checkpointed(tmp_path / "one").items():
        np.testing.assert_allclose(found[name], value, atol=1e-5)


@pytest.mark.parametrize(
    ("batch_size", "settings", "expected", "warns"),
    [
        (16, {}, "from 8 images.", False),
        (16, {"synchronized_batch_norm": True}, "from 16 images, synchronised", False),
        (64, {"batch_norm_images": 64}, "from 64 images, synchronised", False),
        (2, {"synchronized_batch_norm": False}, "from 1 image, but the recipe calls for 2", True),
        (
            64,
            {"batch_norm_images": 64, "micro_batch_size": 4},
            SYNC_HINT,
            True,
        ),
        (2, {"jit_compile": True}, SYNC_HINT, True),
        (2, {"frozen_statistics": True}, "takes 1 image a step.", False),
    ],
)
def test_batch_norm_on_two_replicas(batch_size, settings, expected, warns, two_replicas, messages):
    with two_replicas.scope():
        report(batch_size, **settings)
    assert expected in messages.messages[-1]
    assert (messages.records[-1].levelname == "WARNING") == warns


def test_micro_batches_are_synchronised_where_xla_can(two_replicas, messages, monkeypatch):
    monkeypatch.setattr(step, "_is_one_host_of_gpus", lambda strategy: True)
    monkeypatch.setattr(step, "_xla_all_reduce_works", lambda strategy: True)
    with two_replicas.scope():
        report(64, batch_norm_images=64, micro_batch_size=16, jit_compile=True)
    assert "with XLA" in messages.messages[0]
    assert "32 images, synchronised over the replicas, but the recipe calls for 64" in messages.text


def test_the_gpu_and_unequal_micro_batches_are_named(messages, monkeypatch):
    install_gpus(monkeypatch, 24)
    report(17, micro_batch_size=16, precision="bfloat16")
    assert messages.messages == [
        "Training on 1 × Card, in bfloat16, with XLA. "
        "The one replica takes 17 images a step, in 2 micro-batches of 8 or 9.",
        "BatchNorm takes its statistics from 8 or 9 images.",
    ]


def test_a_misspelt_choice_is_refused():
    with pytest.raises(UserError, match="True, False or 'auto', not 'False'"):
        Execution(synchronized_batch_norm="False")

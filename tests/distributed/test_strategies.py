import importlib.metadata
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import tensorflow as tf

from keras_advrobust.distributed.strategies import make_strategy
from keras_advrobust.errors import UserError

ROOT = Path(__file__).parents[2]


@pytest.fixture
def tpu(monkeypatch):
    """Stands in for the TPU build, and for all that would reach a TPU or a metadata server."""
    calls = mock.Mock()
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", calls.resolver)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", calls.connect)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", calls.initialize)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", calls.strategy)
    return calls


@pytest.mark.parametrize(("name", "connects"), [("local", []), ("my-pod", ["connect"])])
def test_a_tpu_is_resolved_and_initialised(tpu, name, connects):
    assert make_strategy("tpu", name) is tpu.strategy.return_value
    assert [call[0] for call in tpu.mock_calls] == ["resolver", *connects, "initialize", "strategy"]
    tpu.resolver.assert_called_once_with(tpu=name)


def test_a_missing_tpu_gets_a_message(tpu):
    tpu.initialize.side_effect = tf.errors.NotFoundError(None, None, "TPUs not found\nin detail")
    with pytest.raises(UserError, match=r'`strategy="tpu"` cannot start: TPUs not found\. A TPU'):
        make_strategy("tpu")


def test_the_plain_tensorflow_names_the_make_target_for_a_tpu(tmp_path):
    """Nothing is mocked. A local TPU is looked for in the process alone."""
    if any(found.name == "libtpu" for found in importlib.metadata.distributions()):
        pytest.skip("the TPU build is installed")
    flags = ["--gin_file=demo.gin", "--strategy=tpu", "--tpu=local"]
    command = [sys.executable, ROOT / "tools/train.py", *flags]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert "--strategy=tpu cannot start" in result.stderr
    assert "`make install-tpu`" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert "\ninstall-tpu:" in (ROOT / "Makefile").read_text()


def test_auto_takes_every_gpu_and_never_looks_for_a_tpu(tpu, monkeypatch):
    assert make_strategy() is tf.distribute.get_strategy()
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind] * 3)
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", lambda devices, **_: devices)
    assert make_strategy() == ["device:GPU:0", "device:GPU:1", "device:GPU:2"]
    assert not tpu.mock_calls


@pytest.mark.parametrize(("text", "cause"), [("", "needs the cluster"), ("{cluster", "not a JSON")])
def test_workers_need_a_valid_tf_config(monkeypatch, text, cause):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(UserError, match=cause):
        make_strategy("multi_worker_mirrored")

import json
import resource
import signal
import time
import types
from unittest import mock

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorflow import make_ndarray

from keras_advrobust.errors import Interrupted, UserError
from keras_advrobust.interfaces import TrainingStage
from keras_advrobust.training import Execution, run_lock
from keras_advrobust.training.state import TrainingState
from keras_advrobust.utils.files import any_path
from tests.training.toy_task import ToyTask, checkpointed, run_toy


def before_step(monkeypatch, number, action):
    take_step = TrainingState.take_step

    def patched(state, batch):
        if int(state.step) + 1 == number:
            action()
        return take_step(state, batch)

    monkeypatch.setattr(TrainingState, "take_step", patched)


def history_of(run):
    return json.loads(run.history.read_bytes())


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return run_toy(tmp_path_factory.mktemp("uninterrupted"))


@pytest.fixture
def quick_lease(monkeypatch):
    monkeypatch.setattr(run_lock, "_HEARTBEAT_SECONDS", 0.2)


@pytest.mark.parametrize("place", ["local", "bucket"])
def test_signals_save_the_step_and_the_run_ends_as_if_undisturbed(
    uninterrupted, place, tmp_path, monkeypatch, quick_lease
):
    folder = tmp_path if place == "local" else "ram://runs/signals"
    for step, number in (3, signal.SIGTERM), (6, signal.SIGINT):
        with monkeypatch.context() as patch:
            before_step(patch, step, lambda number=number: signal.raise_signal(number))
            with pytest.raises(Interrupted) as caught:
                run_toy(folder)
        assert caught.value.signal == number
        assert checkpointed(folder)["step/.ATTRIBUTES/VARIABLE_VALUE"] == step
    run = run_toy(folder)
    np.testing.assert_equal(checkpointed(folder), checkpointed(uninterrupted.path))
    assert history_of(run) == history_of(uninterrupted)
    np.testing.assert_equal(*(each.load_model()[0].get_weights() for each in (run, uninterrupted)))
    assert any(run.path.glob("train"))


def test_a_full_disk_leaves_the_last_checkpoint_readable(uninterrupted, tmp_path, monkeypatch):
    save, limits = TrainingState.save, resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_on_a_disk_that_fills(state, folder):
        try:
            if int(state.step) == 8:
                resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
            save(state, folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingState, "save", save_on_a_disk_that_fills)
        with pytest.raises(UserError, match=r"Cannot write a checkpoint.*File too large"):
            run_toy(tmp_path)
    assert checkpointed(tmp_path)["step/.ATTRIBUTES/VARIABLE_VALUE"] == 4
    run_toy(tmp_path)
    np.testing.assert_equal(checkpointed(tmp_path), checkpointed(uninterrupted.path))
    assert not list(tmp_path.glob("checkpoints/*_temp*"))


@pytest.mark.parametrize("place", ["local", "bucket"])
def test_a_second_process_is_kept_out(place, tmp_path, quick_lease, monkeypatch):
    folder = any_path(tmp_path if place == "local" else "ram://runs/locked")

    def sleep_until_a_heartbeat(seconds):
        """A busy machine can delay the holder's heartbeat for longer than the quick lease lasts."""
        assert seconds > run_lock._HEARTBEAT_SECONDS
        before, deadline = (folder / ".lock").read_bytes(), time.monotonic() + 60
        while (folder / ".lock").read_bytes() == before:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with run_lock.lock_folder(folder):
        monkeypatch.setattr(run_lock, "time", types.SimpleNamespace(sleep=sleep_until_a_heartbeat))
        with pytest.raises(UserError, match="Another process is training"):
            run_toy(folder)
    assert not (folder / "run.json").exists()


def test_the_lease_of_a_killed_process_runs_out(quick_lease):
    folder = any_path("ram://runs/left")
    with run_lock.lock_folder(folder):
        left = (folder / ".lock").read_bytes()
    run_lock.write_text(folder / ".lock", left.decode())
    with run_lock.lock_folder(folder):
        assert (folder / ".lock").read_bytes() != left


def test_more_steps_for_a_finished_run_make_a_further_stage_with_its_own_schedule(tmp_path):
    run = run_toy(tmp_path)
    finished = history_of(run)
    run_toy(tmp_path, steps=16)
    assert history_of(run)[:2] == finished
    assert [entry["step"] for entry in history_of(run)] == [4, 8, 12, 16]
    events = EventAccumulator(str(tmp_path / "train"), {"tensors": 0}).Reload()
    rates = {e.step: make_ndarray(e.tensor_proto) for e in events.Tensors("learning_rate")}
    assert rates[10] == pytest.approx(0.1)  # the peak again, after a warm-up
    assert [rates[step + 8] for step in range(1, 9)] == [rates[step] for step in range(1, 8)] + [0]
    with pytest.raises(UserError, match="has taken 16 steps already"):
        run_toy(tmp_path, steps=8)


def test_more_steps_for_a_run_that_stopped_early_make_a_further_stage_too(tmp_path):
    def run(steps):
        task = ToyTask()
        task.validate = lambda: {"score": 1 / (1 + len(list(tmp_path.glob("history.json"))))}
        return [
            e["step"] for e in history_of(run_toy(tmp_path, steps, task, evaluations=4, patience=1))
        ]

    assert run(8) == run(8) == [2, 4]
    assert run(16) == [2, 4, 7]


def test_a_run_does_not_resume_on_another_validation_set(uninterrupted):
    task = ToyTask()
    task.predictor.validated_on = set("abd")
    with pytest.raises(UserError, match="validated on other data"):
        run_toy(uninterrupted.path, task=task)


def test_two_replicas_match_one_device(two_replicas, tmp_path):
    run_toy(tmp_path / "one", task=ToyTask(batch_norm=False))
    for steps in 8, 8:  # the second only restores
        with two_replicas.scope():
            execution = Execution(micro_batch_size=1)
            run_toy(tmp_path / "two", steps, ToyTask(batch_norm=False), execution=execution)
    found, expected = checkpointed(tmp_path / "two"), checkpointed(tmp_path / "one")
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-5)


def test_a_float16_run_validates_and_saves_in_float32_and_may_go_on_in_float32(tmp_path):
    task, seen = ToyTask(), []
    validate = task.validate
    task.validate = lambda: seen.append(task.network.layers[-1].compute_dtype) or validate()
    run = run_toy(tmp_path, task=task, execution=Execution("float16"))
    assert seen == ["float32"] * 2
    assert {layer.compute_dtype for layer in run.load_model()[0].layers} == {"float32"}
    run_toy(tmp_path, steps=10, execution=Execution("float16"))
    ((_, steps_at_this_scale),) = checkpointed(tmp_path)["loss_scales/.ATTRIBUTES/VARIABLE_VALUE"]
    assert steps_at_this_scale > 2  # so the count went on from the first run's
    assert history_of(run_toy(tmp_path, steps=12))[-1]["step"] == 12


def test_the_batches_are_told_where_each_stage_starts(tmp_path):
    task = ToyTask(batch_norm=False)
    task.stages.insert(0, TrainingStage("first", task.stages[0].make_model, fraction=0.4))
    with mock.patch.object(task, "batches", wraps=task.batches) as batches:
        run_toy(tmp_path, steps=8, task=task)
    assert batches.call_args_list[0] == mock.call(4, 0, 0, mock.ANY, [0, 3])

"""A run in a bucket resumes whatever partial files a killed process left there."""

import json
import uuid

import pytest
import tensorflow as tf

from keras_advrobust.training import run_lock
from keras_advrobust.utils.files import write_text
from tests.training.toy_task import run_toy


@pytest.fixture
def run(monkeypatch):
    """In a bucket that, like GCS, refuses to delete a file as a tree."""
    rmtree = tf.io.gfile.rmtree

    def remove_folder(path):
        if not tf.io.gfile.isdir(path):
            raise tf.errors.NotFoundError(None, None, f"{path} is no folder.")
        rmtree(path)

    monkeypatch.setattr(tf.io.gfile, "rmtree", remove_folder)
    monkeypatch.setattr(run_lock, "_HEARTBEAT_SECONDS", 0.2)
    run = run_toy(f"ram://{uuid.uuid4()}/run")
    write_text(run.path / ".partial-k2x9", "a heartbeat")
    write_text(run.checkpoints / "ckpt-9_temp" / "part-00000", "half a checkpoint")
    return run


def last_step_after_resuming(run):
    return json.loads(run_toy(run.path, steps=12).history.read_bytes())[-1]["step"]


def test_leftover_files_and_folders_are_removed(run):
    assert last_step_after_resuming(run) == 12
    assert not run.path.glob(".partial-*")
    assert not run.checkpoints.glob("*_temp*")


def test_a_leftover_that_cannot_be_removed_does_not_stop_the_run(run, monkeypatch):
    remove = tf.io.gfile.remove

    def remove_unless_held(path):
        if path.endswith(".partial-k2x9"):
            raise tf.errors.PermissionDeniedError(None, None, "The object is under a hold.")
        remove(path)

    monkeypatch.setattr(tf.io.gfile, "remove", remove_unless_held)
    assert last_step_after_resuming(run) == 12
    assert (run.path / ".partial-k2x9").exists()

"""Checks that a stored run can go on with a task's data, and records that data."""

import hashlib
from collections.abc import Mapping
from typing import Any

from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Task, TrainingInputs
from keras_advrobust.io.input_keys import as_content_keys
from keras_advrobust.run_folder import RunFolder

# Shares of a split, which leave room to mend a few images or withdraw a patient before resuming.
_LEAST_KNOWN = 0.9
_LEAST_KEPT = 0.5


def data_record(task: Task) -> dict[str, Any]:
    """What run.json holds about the data, beside the predictor's keys."""
    inputs = task.inputs()
    return {
        "choices": task.choices(),
        "data_digest": _digest(inputs),
        "unreadable": list(inputs.unreadable),
    }


def restore_task(task: Task, run: RunFolder, manifest: Mapping[str, Any]) -> bool:
    """Gives the task the run's splits and choices. Returns whether the data has changed."""
    predictor = task.predictor
    if manifest["classes"] != predictor.metadata()["classes"]:
        raise _other_data(run)
    trained_on, validated_on = set(manifest["trained_on"]), set(manifest["validated_on"])
    task.restore(manifest.get("choices", {}), trained_on, validated_on)
    inputs, predictor = task.inputs(), task.predictor
    keys = [each for each, _ in (*inputs.train, *inputs.val)]
    trained_on, validated_on = (as_content_keys(old, keys) for old in (trained_on, validated_on))
    # The model in INIT_FROM may have brought named keys too.
    predictor.trained_on = as_content_keys(predictor.trained_on, keys)
    if not _are_alike(trained_on, predictor.trained_on):
        raise _other_data(run)
    if not _are_alike(validated_on, predictor.validated_on):
        raise UserError(
            f"{run.path} was validated on other data, so its best score would not compare. "
            f"Choose another --model_dir, with INIT_FROM='{run.path}' to go on from its best model."
        )
    has_new_inputs = bool(
        predictor.trained_on - trained_on or predictor.validated_on - validated_on
    )
    predictor.trained_on |= trained_on
    if "data_digest" not in manifest:
        return has_new_inputs
    return manifest["data_digest"] != _digest(inputs)


def _other_data(run: RunFolder) -> UserError:
    return UserError(f"{run.path} was trained on other data. Choose another --model_dir.")


def _are_alike(before: set[str], now: set[str]) -> bool:
    common = len(before & now)
    return common >= _LEAST_KNOWN * len(now) and common >= _LEAST_KEPT * len(before)


def _digest(inputs: TrainingInputs) -> str:
    """Of the inputs' contents and labels, whatever their names and order."""
    digest = hashlib.sha256()
    for split in inputs.train, inputs.val:
        for row in sorted(keys.content.encode() + labels for keys, labels in split):
            digest.update(row)
        digest.update(b"\n")
    return digest.hexdigest()[:16]

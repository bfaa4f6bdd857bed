"""Records which data a run trains on, and checks it when the run is resumed."""

import hashlib
from collections.abc import Mapping
from typing import Any

from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Task, TrainingInputs
from keras_advrobust.io.input_keys import as_content_keys
from keras_advrobust.run_folder import RunFolder

# A split may change a little before resuming, as when images are repaired or withdrawn.
_MIN_KNOWN_FRACTION = 0.9  # of the current inputs, that the run had
_MIN_KEPT_FRACTION = 0.5  # of the run's inputs, that are still there


def describe_data(task: Task) -> dict[str, Any]:
    """The entries of run.json about the data, other than the predictor's input keys."""
    inputs = task.inputs()
    return {
        "choices": task.choices(),
        "data_digest": _digest(inputs),
        "unreadable": list(inputs.unreadable),
    }


def restore_task(task: Task, run: RunFolder, manifest: Mapping[str, Any]) -> bool:
    """Gives the task the run's splits and choices. Returns whether the data has changed."""
    other_data = UserError(f"{run.path} was trained on other data. Choose another `model_dir`.")
    if manifest["classes"] != task.predictor.metadata()["classes"]:
        raise other_data
    trained_on, validated_on = set(manifest["trained_on"]), set(manifest["validated_on"])
    task.restore(manifest.get("choices", {}), trained_on, validated_on)
    inputs, predictor = task.inputs(), task.predictor
    keys = [each for each, _ in (*inputs.train, *inputs.val)]
    trained_on, validated_on = (as_content_keys(old, keys) for old in (trained_on, validated_on))
    # The model in `init_from` may also have keys of the older kind, which depend on file names.
    predictor.trained_on = as_content_keys(predictor.trained_on, keys)
    if not _mostly_overlap(trained_on, predictor.trained_on):
        raise other_data
    if not _mostly_overlap(validated_on, predictor.validated_on):
        raise UserError(
            f"{run.path} was validated on other data, so its best score would not compare. "
            f"Choose another `model_dir`, with `init_from='{run.path}'` to go on from its best "
            "model."
        )
    has_new_inputs = bool(
        predictor.trained_on - trained_on or predictor.validated_on - validated_on
    )
    predictor.trained_on |= trained_on
    if "data_digest" not in manifest:
        return has_new_inputs
    return manifest["data_digest"] != _digest(inputs)


def _mostly_overlap(before: set[str], now: set[str]) -> bool:
    common = len(before & now)
    return common >= _MIN_KNOWN_FRACTION * len(now) and common >= _MIN_KEPT_FRACTION * len(before)


def _digest(inputs: TrainingInputs) -> str:
    """Hashes the inputs' contents and labels. Their names and order do not matter."""
    digest = hashlib.sha256()
    for split in inputs.train, inputs.val:
        for row in sorted(keys.content.encode() + labels for keys, labels in split):
            digest.update(row)
        digest.update(b"\n")
    return digest.hexdigest()[:16]

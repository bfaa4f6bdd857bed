"""Train vision models that stay accurate under noise, blur, domain shift and attack."""

from pathlib import Path
from typing import Any


def load(run_folder: str | Path, last: bool = False) -> Any:
    """Opens a run folder's best model, or its last one, ready to `predict` and `evaluate`."""
    # Imported here so that `--help` does not wait for TensorFlow.
    from keras_advrobust.run_folder import RunFolder

    run = RunFolder(run_folder)
    if run.read_manifest()["task"] == "detection":
        from keras_advrobust.detection import Detector

        return Detector.from_metadata(*run.load_model(last))
    from keras_advrobust.classification import SliceClassifier

    return SliceClassifier.from_metadata(*run.load_model(last))

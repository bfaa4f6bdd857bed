"""Train vision models that stay accurate under noise, blur, domain shift and attack."""

from pathlib import Path
from typing import Any

__version__ = "0.1.0"


def load(run_folder: str | Path, last: bool = False) -> Any:
    """Loads a trained `Detector` or `SliceClassifier`, ready to `predict` and `evaluate`.

    Args:
        run_folder: A local folder or a bucket path that training wrote.
        last: Load the last model instead of the one with the best validation score.
    """
    # Imported here so that `--help` does not wait for TensorFlow.
    from keras_advrobust.run_folder import RunFolder

    run = RunFolder(run_folder)
    if run.read_manifest()["task"] == "detection":
        from keras_advrobust.detection import Detector

        return Detector.from_metadata(*run.load_model(last))
    from keras_advrobust.classification import SliceClassifier

    return SliceClassifier.from_metadata(*run.load_model(last))

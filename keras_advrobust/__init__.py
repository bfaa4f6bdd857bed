"""Train vision models that stay accurate under noise, blur, domain shift and attack."""

from pathlib import Path
from typing import Any


def load(run_folder: str | Path, last: bool = False) -> Any:
    """Opens a run folder's best model, or its last one, ready to `predict` and `evaluate`."""
    # Imported here so that `--help` does not wait for TensorFlow.
    from keras_advrobust.detection import Detector
    from keras_advrobust.run_folder import RunFolder

    network, metadata = RunFolder(Path(run_folder)).load_model(last)
    return {"detection": Detector}[metadata["task"]].from_metadata(network, metadata)

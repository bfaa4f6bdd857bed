"""Writes a predictor as the next version of a TF Serving model."""

from pathlib import Path

import keras

from keras_advrobust.files import atomic_path
from keras_advrobust.interfaces import Predictor


def export(predictor: Predictor, folder: Path) -> Path:
    """Returns the new version's folder, which appears whole or not at all."""
    archive = keras.export.ExportArchive()
    archive.track(predictor.network)
    for name, (function, spec) in predictor.signatures().items():
        archive.add_endpoint(name, function, [spec])
    versions = [int(path.name) for path in folder.glob("*") if path.name.isdecimal()]
    destination = folder / str(max(versions, default=0) + 1)
    with atomic_path(destination) as draft:
        archive.write_out(str(draft), verbose=False)
    return destination

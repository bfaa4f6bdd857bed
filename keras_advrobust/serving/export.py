"""Writes a predictor as the next version of a TF Serving model."""

import errno
from collections.abc import Mapping
from pathlib import Path

import keras

from keras_advrobust.files import clear_leftovers, scratch_folder
from keras_advrobust.interfaces import Predictor, Signature
from keras_advrobust.reading.output_folder import list_as_output
from keras_advrobust.serving.checks import require_agreement, require_stock_operations
from keras_advrobust.serving.warm_up import example_input, write_warm_up


def export(predictor: Predictor, folder: Path) -> Path:
    """Returns the new version's folder, which appears whole and checked, or not at all."""
    signatures = predictor.signatures()
    examples = {name: example_input(signature.spec) for name, signature in signatures.items()}
    folder.mkdir(parents=True, exist_ok=True)
    clear_leftovers(folder)
    with scratch_folder(folder) as scratch:
        draft = scratch / "model"
        write_saved_model(predictor.network, signatures, draft)
        write_warm_up(draft, signatures, examples)
        require_stock_operations(draft)
        require_agreement(draft, signatures, examples)
        # Listed in the version's own folder, so that the base path holds nothing but versions.
        list_as_output(draft, {path.name for path in draft.iterdir()})
        return publish(draft, folder)


def write_saved_model(
    network: keras.Model, signatures: Mapping[str, Signature], folder: Path
) -> None:
    archive = keras.export.ExportArchive()
    archive.track(network)
    for name, signature in signatures.items():
        archive.add_endpoint(name, signature.function, [signature.spec])
    archive.write_out(str(folder), verbose=False)


def publish(draft: Path, folder: Path) -> Path:
    """Renames a draft to the next version. A folder that has content is never replaced."""
    versions = [int(path.name) for path in folder.iterdir() if path.name.isdecimal()]
    version = max(versions, default=0) + 1
    while True:
        try:
            return draft.rename(folder / str(version))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            version += 1  # another export came first

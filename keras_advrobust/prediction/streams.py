"""What both tasks need to answer a stream of files, of which some may be bad."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Prediction

Item = TypeVar("Item")


def or_failure(read: Callable[[Path], Item], path: Path) -> Item | Prediction:
    """What `read` returns, or for a bad file a prediction that says what is wrong with it."""
    try:
        return read(path)
    except UserError as error:
        return Prediction(path, {"error": str(error)})
    except OSError as error:
        return Prediction(path, {"error": f"{path} cannot be read ({error.strerror})."})


def answer_of(prediction: Prediction) -> dict[str, Any]:
    """The record, for a caller who asked about this file alone."""
    if "error" in prediction.record:
        raise UserError(prediction.record["error"])
    return prediction.record


def name_in(source: Path, path: Path) -> str:
    """Never leads out of a folder that it is joined to, though an index may list any path."""
    if path == source:
        return path.absolute().name
    if source.is_dir():
        return path.relative_to(source).as_posix()
    whole, folder = (Path(os.path.abspath(each)) for each in (path, source.parent))  # noqa: PTH100
    return whole.relative_to(folder if folder in whole.parents else whole.anchor).as_posix()


def named_records(source: Path, predictions: Iterable[Prediction]) -> Iterator[dict[str, Any]]:
    """The entries of predictions.json for the inputs at or under `source`."""
    return ({"file": name_in(source, each.path)} | each.record for each in predictions)

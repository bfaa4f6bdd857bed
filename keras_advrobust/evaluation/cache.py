"""Stores each condition's result under a digest of everything that it depends on."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from keras_advrobust.distributed import gather_from_workers, is_chief
from keras_advrobust.interfaces import Evaluator, Metrics, Predictor
from keras_advrobust.utils.files import write_text

_PACKAGE = Path(__file__).parents[1]
_PRESENTATION = ("cli", "reporting")


class ResultCache:
    """The results of one model on one test set. With no folder, nothing is kept."""

    def __init__(self, folder: Path | None, model: Predictor, evaluator: Evaluator) -> None:
        self._folder = folder and folder / _digest(_key_parts(model, evaluator))
        self._writes = is_chief()

    def read(self, key: object) -> Metrics | None:
        record = None
        if self._folder:
            with contextlib.suppress(FileNotFoundError, ValueError):
                record = json.loads((self._folder / _file_name(key)).read_bytes())
        # If one worker scores a condition, all must join in.
        return record if all(gather_from_workers(int(record is not None))) else None

    def write(self, key: object, record: Metrics) -> None:
        if self._folder and self._writes:
            write_text(self._folder / _file_name(key), json.dumps(record))


def _digest(parts: Iterable[bytes]) -> str:
    combined = hashlib.sha256()
    for part in parts:
        combined.update(hashlib.sha256(part).digest())
    return combined.hexdigest()[:24]


def is_cached_result(path: Path) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{24}/[0-9a-f]{24}\.json", f"{path.parent.name}/{path.name}"))


def _file_name(key: object) -> str:
    return f"{_digest([repr(key).encode()])}.json"


def _key_parts(model: Predictor, evaluator: Evaluator) -> Iterator[bytes]:
    yield _source_digest().encode()
    yield json.dumps([model.metadata(), list(evaluator.keys), list(evaluator.groups)]).encode()
    yield model.network.to_json().encode()
    yield from (weight.numpy().tobytes() for weight in model.network.weights)
    yield from evaluator.cache_key_parts()


@functools.cache
def _source_digest() -> str:
    """Any change of code can change a metric, even without a new version number."""
    files = sorted(_PACKAGE.rglob("*.py"))
    return _digest(
        file.read_bytes()
        for file in files
        if file.relative_to(_PACKAGE).parts[0] not in _PRESENTATION
    )

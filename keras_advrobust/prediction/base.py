"""The base class of both tasks' predictors: evaluation, and batched prediction on files."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_advrobust.errors import UserError
from keras_advrobust.evaluation import Request, evaluate
from keras_advrobust.evaluation.batching import pixel_count
from keras_advrobust.interfaces import Metrics, Prediction, Predictor
from keras_advrobust.utils.prefetch import batched, parallel_map, prefetch_batches

_FILES_AHEAD = 4


@dataclasses.dataclass
class LoadedInput:
    """An image, a video frame or a volume that is ready for the network."""

    rows: Any  # the network's input for each of its images, as a sequence
    make_prediction: Callable[[list[Any]], Prediction]  # takes the output for each row
    pixel_count: int = 0  # of any full-size image that it keeps in memory


class BasePredictor(Predictor):
    """Loads files on background threads and batches them. A bad file does not stop the rest."""

    @property
    def inference(self) -> Any:
        """The task's `Inference` for the current attributes."""
        raise NotImplementedError

    def evaluate(self, data: str | Path, split: str | None = None, **options: Any) -> Metrics:
        """Returns the content of metrics.json. `options` are fields of `evaluation.Request`."""
        return evaluate({"model": self}, Request(data, split, **options)).as_metrics()

    def predict_files(self, paths: Sequence[Path]) -> Iterator[Prediction]:
        """Yields predictions in order, lazily. That of a bad file holds its `error`."""
        batches = batched(
            self._load_all(paths),
            self.inference.batch_size,
            pixels=lambda item: item.pixel_count,
            length=lambda item: max(len(item.rows), 1),
        )
        for batch in prefetch_batches(batches):
            rows = [row for item in batch for row in item.rows]
            outputs = iter(self._predict_batch(rows) if rows else ())
            for item in batch:
                yield item.make_prediction([next(outputs) for _ in item.rows])

    def _load(self, path: Path) -> Iterable[LoadedInput]:
        """Raises UserError or OSError at once for a bad file. It runs on a background thread."""
        raise NotImplementedError

    def _is_large(self, path: Path) -> bool:
        """Whether to load it alone, because one on each thread would take too much memory."""
        raise NotImplementedError

    def _predict_batch(self, rows: list[Any]) -> Iterable[Any]:
        """Returns the output for each row."""
        raise NotImplementedError

    def _load_all(self, paths: Sequence[Path]) -> Iterator[LoadedInput]:
        def load(path: Path) -> Iterable[LoadedInput]:
            try:
                return self._load(path)
            except UserError as error:
                message = str(error)
            except OSError as error:
                message = f"{path} cannot be read ({error.strerror})."
            return [LoadedInput([], lambda _: Prediction(path, {"error": message}))]

        load_ahead = functools.partial(parallel_map, ahead=_FILES_AHEAD, pixels=pixel_count)
        for are_large, group in itertools.groupby(paths, self._is_large):
            map_files: Any = map if are_large else load_ahead
            yield from itertools.chain.from_iterable(map_files(load, group))


def record_or_raise(prediction: Prediction) -> dict[str, Any]:
    if "error" in prediction.record:
        raise UserError(prediction.record["error"])
    return prediction.record


def relative_name(source: Path, path: Path) -> str:
    """An input's name in the output. It has no "..", even if an index lists a path elsewhere."""
    if path == source:
        return path.absolute().name
    if source.is_dir():
        return path.relative_to(source).as_posix()
    whole, folder = (Path(os.path.abspath(each)) for each in (path, source.parent))  # noqa: PTH100
    return whole.relative_to(folder if folder in whole.parents else whole.anchor).as_posix()


def named_records(source: Path, predictions: Iterable[Prediction]) -> Iterator[dict[str, Any]]:
    """The entries of predictions.json for the inputs at or under `source`."""
    return ({"file": relative_name(source, each.path)} | each.record for each in predictions)

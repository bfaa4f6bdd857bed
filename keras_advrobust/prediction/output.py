"""Writes predictions.json and the annotated pictures and videos, as the answers come."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from keras_advrobust.errors import UserError
from keras_advrobust.files import atomic_path, write_text
from keras_advrobust.interfaces import Prediction, Predictor
from keras_advrobust.prediction.streams import name_in, named_records
from keras_advrobust.prediction.video import is_video, video_writer
from keras_advrobust.terminal import log, progress_bar


def write_predictions(
    predictor: Predictor, source: str | Path, output: str | Path, pictures: bool = True
) -> None:
    """Does what the `predict` command does. Bad files raise UserError once the rest is written."""
    source = Path(source)
    results, annotated = Path(output, "predictions.json"), Path(output, "annotated")
    if not source.exists():
        raise UserError(f"The input {source} does not exist.")
    own = annotated.resolve()
    inputs = [path for path in predictor.find_inputs(source) if own not in path.resolve().parents]
    if not inputs:
        raise UserError(f"All the inputs lie in {annotated}. Choose another output folder.")

    predictions = _with_progress(predictor.predict_files(inputs), inputs)
    if pictures:
        _claim(annotated)
        predictions = _with_pictures(predictions, _picture_paths(source, inputs, annotated))
    errors = []
    with atomic_path(results) as draft, draft.open("w") as file:
        file.write("[")
        for number, record in enumerate(named_records(source, predictions)):
            file.write(",\n" if number else "\n")
            file.write(json.dumps(record, allow_nan=False))
            if "error" in record:
                errors.append(record["error"])
        file.write("\n]\n")
    summary = f"{results} has the answers for {len(inputs) - len(errors)} of {len(inputs)} inputs."
    if errors:
        raise UserError(f"{errors[0]} {summary}")
    log.info(summary)


def _claim(annotated: Path) -> None:
    """Marks the folder as ours, so that a user's own folder of that name is never written to."""
    mark = annotated.with_name(f".{annotated.name}")
    if not mark.exists() and any(annotated.glob("*")):
        raise UserError(
            f"{annotated} holds files that predict did not write. Choose another output folder."
        )
    write_text(mark, "")


def _with_progress(predictions: Iterable[Prediction], inputs: list[Path]) -> Iterator[Prediction]:
    places = {path: place for place, path in enumerate(inputs)}
    with progress_bar(transient=True) as bar:
        task = bar.add_task("Predicting", total=len(inputs), status="")
        for prediction in predictions:
            yield prediction
            frame = prediction.frame
            share = (frame.number + 1) / max(frame.count, frame.number + 1) if frame else 1
            status = f"frame {frame.number}" if frame else ""
            bar.update(task, completed=places[prediction.path] + share, status=status)


def _picture_paths(source: Path, inputs: list[Path], folder: Path) -> dict[Path, Path]:
    """A name keeps its suffix and gets the new one, so that no two inputs share a picture."""
    names = {name_in(source, path): path for path in inputs}
    paths = {}
    for name, path in names.items():
        suffix = ".mp4" if is_video(path) else ".jpg"
        stem = name.removesuffix(suffix)
        paths[path] = folder / f"{name if stem in names else stem}{suffix}"
    return paths


def _with_pictures(
    predictions: Iterable[Prediction], paths: dict[Path, Path]
) -> Iterator[Prediction]:
    for path, of_file in itertools.groupby(predictions, lambda prediction: prediction.path):
        try:
            yield from _drawing(of_file, paths[path])
        except OSError as error:
            log.warning(f"{paths[path]} cannot be written: {error.strerror or error}.")
            yield from of_file  # noqa: B031 (what is left of it)


def _drawing(of_file: Iterator[Prediction], path: Path) -> Iterator[Prediction]:
    """Yields each prediction before drawing it, so that a failure to draw loses none."""
    with contextlib.ExitStack() as stack:
        for prediction in of_file:
            yield prediction
            if not prediction.draw:
                continue
            picture, frame = prediction.draw(), prediction.frame
            if not frame:
                picture.save(stack.enter_context(atomic_path(path)), quality=92)
                continue
            if frame.number == 0:
                writer = video_writer(path, picture.height, picture.width, frame.rate)
                append = stack.enter_context(writer)
            append(np.asarray(picture))

"""Writes predictions.json and the annotated pictures and videos, as the predictions arrive."""

import contextlib
import errno
import itertools
import json
import os
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Prediction, Predictor
from keras_advrobust.io.output_folder import JPEG_QUALITY, OutputFolder, has_our_jpeg_encoding
from keras_advrobust.io.video import has_our_video_encoding, is_video, video_writer
from keras_advrobust.prediction.base import relative_name
from keras_advrobust.utils.terminal import log, progress_bar

_END = "\n]\n"
# Release 0.1.0 recorded no digests, so its output is recognised by these keys and this marker.
_OLD_MARKER = ".annotated"
_RECORD_KEYS = {"error"}, {"height", "width", "detections"}, {"class_name", "probabilities"}
_UNFINISHED = "predict stopped early, so this and all later inputs lack some or all results."
_RESULTS, _ANNOTATED = "predictions.json", "annotated"
_DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG

_Stream = Generator[Prediction, None, None]


def write_predictions(
    predictor: Predictor, source: str | Path, output: str | Path, pictures: bool = True
) -> None:
    """Does what the `predict` command does. Bad files raise UserError once the rest is written.

    Args:
        predictor: A model, as `keras_advrobust.load` returns it.
        source: An input file, or a folder of them.
        output: The folder for predictions.json and the annotated pictures and videos.
        pictures: Whether to write those pictures and videos.
    """
    source = Path(source)
    if not source.exists():
        raise UserError(f"The input {source} does not exist.")
    folder = _output_folder(Path(output))
    folders = [_ANNOTATED] if pictures or folder.has_output(_ANNOTATED) else []
    with folder.claim([_RESULTS], folders), contextlib.ExitStack() as streams:
        inputs = predictor.find_inputs(source)
        if folders:
            _require_outside(folder.path / _ANNOTATED, inputs)
        names = _picture_names(source, inputs) if pictures else {}
        folder.require_replaceable(names.values())

        def closing(stream: _Stream) -> _Stream:
            return streams.enter_context(contextlib.closing(stream))

        predictions = closing(_with_progress(predictor.predict_files(inputs), inputs))
        first = next(predictions)  # if this fails, any earlier output is kept
        folder.remove(_RESULTS, *folders)
        (folder.path / _OLD_MARKER).unlink(missing_ok=True)
        stream: Iterator[Prediction] = itertools.chain([first], predictions)
        problems: list[str] = []
        if pictures:
            stream = closing(_with_pictures(stream, folder, names, problems))
        errors = _write_records(stream, source, inputs, folder)
    predicted = f"{len(inputs) - len(errors)} of {len(inputs)} inputs"
    summary = f"{folder.path / _RESULTS} has the predictions for {predicted}."
    if problems or errors:
        raise UserError(" ".join([*problems, *errors[:1], summary]))
    log.info(summary)


def _output_folder(path: Path) -> OutputFolder:
    def is_old_picture(file: Path) -> bool:
        is_ours = has_our_video_encoding if is_video(file) else has_our_jpeg_encoding
        return (path / _OLD_MARKER).is_file() and is_ours(file)

    return OutputFolder(path, {_RESULTS: _is_record_file, _ANNOTATED: is_old_picture})


def _require_outside(annotated: Path, inputs: list[Path]) -> None:
    place = annotated.resolve()
    for path in inputs:
        # Path.resolve raises on a link to itself, which is only one bad input.
        if Path(os.path.realpath(path)).is_relative_to(place):
            raise UserError(
                f"The input {path} lies in {annotated}, which predict replaces. "
                "Choose another output folder."
            )


def _write_records(
    predictions: Iterable[Prediction], source: Path, inputs: list[Path], folder: OutputFolder
) -> list[str]:
    """Returns the bad files' messages. Whatever stops it, the finished records are kept."""
    index_of = {path: index for index, path in enumerate(inputs)}
    names = [*(relative_name(source, path) for path in inputs), None]
    errors, failure = [], None
    with folder.writing(_RESULTS) as draft, draft.open("wb", buffering=0) as file:
        records = _RecordFile(file)
        try:
            for prediction in predictions:
                index = index_of[prediction.path]
                finished = index if prediction.frame else index + 1
                records.add({"file": names[index]} | prediction.record, finished, names[finished])
                if "error" in prediction.record:
                    errors.append(prediction.record["error"])
        except BaseException as error:
            if records.is_empty:
                raise
            failure = error
        records.end(is_complete=failure is None)
    if failure is None:
        return errors
    summary = (
        f"The output is partial: {folder.path / _RESULTS} has the records of the first "
        f"{records.finished_inputs} of {len(inputs)} inputs."
    )
    if isinstance(failure, OSError) and failure.errno in _DISK_FULL:
        raise UserError(f"{failure.strerror}. {summary} Make room, and run it again.") from failure
    log.warning(summary)
    raise failure


def _with_progress(predictions: Iterable[Prediction], inputs: list[Path]) -> _Stream:
    index_of = {path: index for index, path in enumerate(inputs)}
    with progress_bar(transient=True) as bar:
        task = bar.add_task("Predicting", total=len(inputs), status="")
        for prediction in _wrap_os_errors(predictions):
            yield prediction
            frame = prediction.frame
            fraction = (frame.number + 1) / max(frame.count, frame.number + 1) if frame else 1
            status = f"frame {frame.number}" if frame else ""
            bar.update(task, completed=index_of[prediction.path] + fraction, status=status)


def _wrap_os_errors(predictions: Iterable[Prediction]) -> _Stream:
    """Keeps a predictor's OSError from being mistaken for a failure to write a picture."""
    try:
        yield from predictions
    except OSError as error:
        raise UserError(f"Prediction failed: {error}.") from error


def _picture_names(source: Path, inputs: list[Path]) -> dict[Path, str]:
    """Appends the new suffix to the old one, so that a.png and a.jpg get different pictures."""
    names = {relative_name(source, path): path for path in inputs}
    pictures = {}
    for name, path in names.items():
        suffix = ".mp4" if is_video(path) else ".jpg"
        stem = name.removesuffix(suffix)
        pictures[path] = f"{_ANNOTATED}/{name if stem in names else stem}{suffix}"
    return pictures


def _with_pictures(
    predictions: Iterable[Prediction],
    folder: OutputFolder,
    names: dict[Path, str],
    problems: list[str],
) -> _Stream:
    """Writes the pictures until the disk is full, and then leaves the space to the records."""
    for path, group in itertools.groupby(predictions, lambda prediction: prediction.path):
        try:
            if not problems:
                yield from _write_annotated(group, folder, names[path])
        except OSError as error:
            failure = f"{folder.path / names[path]} cannot be written: {error.strerror or error}."
            if error.errno in _DISK_FULL:
                problems.append(f"{failure} The pictures are partial: it and the rest are missing.")
            else:
                log.warning(failure)
        yield from group  # noqa: B031 (the rest of the group)


def _write_annotated(group: Iterator[Prediction], folder: OutputFolder, name: str) -> _Stream:
    """Yields each prediction before drawing it, so that a failure to draw loses none."""
    with contextlib.ExitStack() as stack:
        for prediction in group:
            yield prediction
            if not prediction.draw:
                continue
            picture, frame = prediction.draw(), prediction.frame
            if not frame:
                with folder.writing(name) as draft:
                    picture.save(draft, quality=JPEG_QUALITY)
                continue
            if frame.number == 0:
                draft = stack.enter_context(folder.writing(name))
                writer = video_writer(draft, picture.height, picture.width, frame.rate)
                append = stack.enter_context(writer)
            append(np.asarray(picture))


class _RecordFile:
    """A JSON list on an unbuffered file, with a record to a line.

    Each record is written together with the ending that would follow it, so the room for that
    ending is already taken if the disk then fills.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._state = 0, b"", 0  # where the records end, their ending, and the finished inputs

    @property
    def is_empty(self) -> bool:
        return not self._state[0]

    @property
    def finished_inputs(self) -> int:
        return self._state[2]

    def add(self, record: dict[str, Any], finished_inputs: int, unfinished: str | None) -> None:
        """`unfinished` names the first input that would lack predictions if no more came."""
        start = self._state[0]
        line = ((",\n" if start else "[\n") + json.dumps(record, allow_nan=False)).encode()
        notice = {"file": unfinished, "error": _UNFINISHED, "partial": True}
        ending = (_END if unfinished is None else f",\n{json.dumps(notice)}{_END}").encode()
        self._write(start, line + ending)
        self._state = start + len(line), ending, finished_inputs  # atomic, in case of a signal

    def end(self, is_complete: bool) -> None:
        """Closes the list, and drops any partly written record."""
        start, ending, _ = self._state
        self._write(start, _END.encode() if is_complete else ending)
        self._file.truncate()

    def _write(self, start: int, content: bytes) -> None:
        self._file.seek(start)
        while content:
            content = content[self._file.write(content) :]


def _is_record_file(path: Path) -> bool:
    """Whether the file starts as a `_RecordFile` does."""
    with path.open("rb") as file:
        if file.read(11) != b'[\n{"file": ':
            return False
        file.seek(2)
        keys = set(json.loads(file.readline().rstrip(b",\n")))
    return any(expected <= keys for expected in _RECORD_KEYS)

"""predictions.json, which stays valid however the work ends."""

import json
from pathlib import Path
from typing import Any, BinaryIO

_END = "\n]\n"
_ANSWERS = {"error"}, {"height", "width", "detections"}, {"class_name", "probabilities"}
_UNFINISHED = "predict stopped early, so this and all later inputs lack some or all answers."


class RecordFile:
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
        """`unfinished` names the first input that would lack answers if no more came."""
        start = self._state[0]
        line = ((",\n" if start else "[\n") + json.dumps(record, allow_nan=False)).encode()
        notice = {"file": unfinished, "error": _UNFINISHED, "partial": True}
        ending = (_END if unfinished is None else f",\n{json.dumps(notice)}{_END}").encode()
        self._write(start, line + ending)
        self._state = start + len(line), ending, finished_inputs  # at once, for a signal may come

    def end(self, is_whole: bool) -> None:
        """Drops a record that was cut short."""
        start, ending, _ = self._state
        self._write(start, _END.encode() if is_whole else ending)
        self._file.truncate()

    def _write(self, start: int, content: bytes) -> None:
        self._file.seek(start)
        while content:
            content = content[self._file.write(content) :]


def is_record_file(path: Path) -> bool:
    """Whether the file starts as a `RecordFile` does."""
    with path.open("rb") as file:
        if file.read(11) != b'[\n{"file": ':
            return False
        file.seek(2)
        keys = set(json.loads(file.readline().rstrip(b",\n")))
    return any(answer <= keys for answer in _ANSWERS)

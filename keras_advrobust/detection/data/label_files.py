"""Recognizes label files of any format by their content, so that none is skipped silently."""

import collections
import contextlib
import functools
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from pathlib import Path

from keras_advrobust.detection.data.formats.base import Splits
from keras_advrobust.detection.data.formats.tfrecord import is_record_name
from keras_advrobust.errors import UserError
from keras_advrobust.io.folders import is_system_folder, visible_files
from keras_advrobust.io.images import IMAGE_SUFFIXES, is_image_name
from keras_advrobust.io.problems import Problem, WithProblems
from keras_advrobust.io.split_names import UNSPLIT, guess_split, parse_split

_HEAD_BYTES = 1 << 16
_BLANKS = BOM_UTF8 + b" \t\r\n"
_SUFFIXES = (".json", ".jsonl", ".xml", ".txt", ".csv", ".tsv", ".yaml", ".yml", ".data")
_NUMBER = r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?"
_YOLO_LINE = re.compile(rf"{_NUMBER}(?:\s+{_NUMBER}){{4,}}")
_IMAGE_NAME = re.compile(rf"(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})\b")
_BOX_WORD = r"b(?:ounding|nd)?[ _-]?box(?:es|_?x)?|x_?(?:min|1|cent(?:er|re))"
_BOX_COLUMN = re.compile(rf'(?:^|[,;|\t]) ?"?(?:{_BOX_WORD}|region_shape_attributes|x\W+y\W+w)')
_JSON_KEY = re.compile(
    rf'"(?:{_BOX_WORD}|box(?:es|2d)?|annotations?|shapes|regions|objects|rectanglelabels'
    r'|category_?id)"\s*:|"images"\s*:\s*\[\s*{'
)
_XML_TAG = re.compile(r"<(?:\w+:)?(?:annotations?|bndbox|box)[\s>/]")


def find_unread_files(folder: Path, splits: Splits) -> WithProblems[list[str]]:
    """The label files under `folder` that no split reads. Unreadable folders are the problems.

    Raises UserError if an unreadable folder's name suggests that it holds labels or a split.
    """
    read = _by_folder(_files_read(splits))
    label_ancestors = {Path(os.path.realpath(folder))}
    label_ancestors.update(above for place in read for above in (Path(place), *Path(place).parents))

    def is_required(place: Path) -> bool:
        defines_splits = guess_split(place.name) != UNSPLIT or place.name.lower() == "imagesets"
        has_labels = is_label_folder(place) or is_label_folder(place.parent)
        is_near = place.parent.resolve() in label_ancestors
        return (defines_splits or has_labels) and is_near and not is_system_folder(place)

    problems: list[Problem] = []
    unread, kinds = [], (_holds_boxes, _is_split_list, _is_failed_export)
    for place, names in visible_files(folder, problems.append, is_required):
        known = read[os.path.realpath(place)]
        others = (place / name for name in names if not (name in known or is_image_name(name)))
        unread += [str(path) for path in others if any(is_such(path) for is_such in kinds)]
        known.update(names)  # a link may lead here again
    return unread, problems


def find_box_files(folder: Path) -> Iterator[Path]:
    """Yields the files at any depth that seem to hold boxes. Only the usual suffixes are tried."""
    for place, names in visible_files(folder):
        usual = (name for name in names if name.lower().endswith(_SUFFIXES) or is_record_name(name))
        yield from filter(_holds_boxes, (place / name for name in usual))


def is_label_folder(folder: Path) -> bool:
    return folder.name.lower() in ("annotations", "annotation", "annots", "labels", "label")


def peek_text(path: Path) -> str:
    """The start and the end of a file in lower case. ASCII reads the same in any encoding."""
    with path.open("rb") as file:
        data = file.read(_HEAD_BYTES)
        if len(data) == _HEAD_BYTES:
            file.seek(max(_HEAD_BYTES, path.stat().st_size - _HEAD_BYTES))
            data += file.read()
    return data.replace(b"\0", b"").decode("ascii", "ignore").lower()


def is_blank(path: Path) -> bool:
    size = path.stat().st_size
    return not size or (size < _HEAD_BYTES and not path.read_bytes().strip(_BLANKS))


def starts_as_yolo(path: Path) -> bool:
    return any(map(_YOLO_LINE.fullmatch, _first_lines(peek_text(path))[:1]))


def lists_images(path: Path) -> bool:
    return any(map(_IMAGE_NAME.search, _first_lines(peek_text(path))[:1]))


def _files_read(splits: Splits) -> Iterator[Path | str]:
    for name, split in splits.items():
        if name != "trainval" or "train" not in splits:
            with contextlib.suppress(UserError):  # raised again if that split is read
                yield from split.files()


def _by_folder(files: Iterable[Path | str]) -> dict[str, set[str]]:
    real, names = functools.cache(os.path.realpath), collections.defaultdict(set)
    for folder, name in map(os.path.split, map(str, files)):
        names[real(folder)].add(name)
    return names


def _is_failed_export(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".xml", ".csv", ".tsv") and is_blank(path)


def _is_split_list(path: Path) -> bool:
    """Whether it lists the images of a split. Pascal VOC's lists for other tasks do not count."""
    is_other_task = path.parent.name.lower() in ("segmentation", "layout", "action")
    if path.suffix.lower() != ".txt" or is_other_task or is_blank(path):
        return False
    return bool(parse_split(path.stem)) or lists_images(path)


def _holds_boxes(path: Path) -> bool:
    """Guesses from the content, for any tool. A file that cannot be opened goes by its suffix."""
    if is_record_name(path.name):
        return True
    try:
        text = peek_text(path).strip() if path.stat().st_size else ""
    except OSError:
        return path.name.lower().endswith(_SUFFIXES)
    if not text or re.search(r"[\x01-\x08]", text[:1000]):  # binary
        return False
    if text[0] in "{[<":
        return bool((_XML_TAG if text[0] == "<" else _JSON_KEY).search(text))
    for number, line in enumerate(_first_lines(text)):
        words = re.split(r'[\s,;|"]+', line)
        numbers = sum(bool(re.fullmatch(_NUMBER, word)) for word in words)
        is_header = len(re.findall("[,;|\t]", line)) > 1 and _BOX_COLUMN.search(line)
        is_row = numbers >= 4 if _IMAGE_NAME.search(line) else numbers >= max(5, len(words) - 2)
        # Under a header that names no box, numbers are a trainer's log or a CT index.
        if is_header or (is_row and (number == 0 or path.suffix.lower() == ".txt")):
            return True
    return False


def _first_lines(text: str) -> list[str]:
    lines = (line.strip() for line in text[:4096].splitlines())
    return [line for line in lines if line and not line.startswith("#")][:5]

"""Knows label files by their content, so that none is passed over in silence."""

import collections
import contextlib
import functools
import os
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from keras_advrobust.detection.data.formats.base import Splits
from keras_advrobust.detection.data.formats.tfrecord import is_record_name
from keras_advrobust.errors import UserError
from keras_advrobust.io.folders import SYSTEM_FOLDERS, Listing, list_folder, visible_files
from keras_advrobust.io.images import IMAGE_SUFFIXES, is_image_name
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.split_names import WHOLE, split_named, split_of


def subfolders(folder: Path) -> list[Path]:
    """Without links that lead back up."""
    children = [folder / name for name in _listing(folder).folders]
    above = {os.path.realpath(place) for place in (folder, *folder.parents)}
    return [c for c in children if not (os.path.islink(c) and os.path.realpath(c) in above)]  # noqa: PTH114


def files_in(folder: Path, *endings: str) -> list[Path]:
    """The files with one of the lower-case endings, in any letter case."""
    return [folder / name for name in _listing(folder).files if name.lower().endswith(endings)]


def subfolder(folder: Path, name: str) -> Path | None:
    """In any letter case, unless `folder` may be entered but not listed, as home folders are."""
    try:
        names = _listing(folder).folders
    except UserError:
        names = [name] if os.path.isdir(folder / name) else []  # noqa: PTH112
    return next((folder / each for each in names if each.lower() == name.lower()), None)


def image_names(folder: Path) -> list[str]:
    """None if the folder cannot be listed, since callers only look around."""
    try:
        return list(filter(is_image_name, _listing(folder).files))
    except UserError:
        return []


def files_under(
    folder: Path, notes: list[str], is_needed: Callable[[Path], bool] = lambda place: False
) -> Iterator[str]:
    """The files at any depth, by their paths from `folder`. See `visible_files`."""
    for place, names in visible_files(folder, notes, is_needed):
        prefix = "".join(f"{part}/" for part in place.relative_to(folder).parts)
        yield from (prefix + name for name in names)


def listing_fault(folder: Path) -> str:
    """Empty if the folder can be listed."""
    try:
        _listing(folder)
    except UserError as error:
        return str(error)
    return ""


def is_label_folder(folder: Path) -> bool:
    return folder.name.lower() in ("annotations", "annotation", "annots", "labels", "label")


def may_hold_data(folder: Path) -> bool:
    return folder.name.lower() not in SYSTEM_FOLDERS


def as_problems(notes: list[str]) -> list[Problem]:
    """What the walk could not read."""
    return [Problem(note.removesuffix(".")) for note in notes]


def _listing(folder: Path) -> Listing:
    """An export without its images has no folder for them, which is not an unreadable one."""
    return list_folder(folder) if os.path.isdir(folder) else Listing([], [])  # noqa: PTH112


_GLANCE_BYTES = 1 << 16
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


def glance(path: Path) -> str:
    """The start and the end of a file in lower case. ASCII reads the same in any encoding."""
    with path.open("rb") as file:
        data = file.read(_GLANCE_BYTES)
        if len(data) == _GLANCE_BYTES:
            file.seek(max(_GLANCE_BYTES, path.stat().st_size - _GLANCE_BYTES))
            data += file.read()
    return data.replace(b"\0", b"").decode("ascii", "ignore").lower()


def is_blank(path: Path) -> bool:
    size = path.stat().st_size
    return not size or (size < _GLANCE_BYTES and not path.read_bytes().strip(_BLANKS))


def starts_as_yolo(path: Path) -> bool:
    return any(map(_YOLO_LINE.fullmatch, _first_lines(glance(path))[:1]))


def lists_images(path: Path) -> bool:
    return any(map(_IMAGE_NAME.search, _first_lines(glance(path))[:1]))


def box_files(folder: Path) -> Iterator[Path]:
    """A quick search at any depth, by the usual suffixes, for a folder that may hold CT instead."""
    for place, names in visible_files(folder, []):
        usual = (name for name in names if name.lower().endswith(_SUFFIXES) or is_record_name(name))
        yield from filter(_holds_boxes, (place / name for name in usual))


def unread_files(folder: Path, splits: Splits) -> tuple[list[str], list[Problem]]:
    """The label files under `folder` that no split reads, and the folders that cannot be read.

    Raises if such a folder lies among the labels, and by its name could change them or the splits.
    """
    read = _by_folder(_files_of(splits))
    homes = {Path(os.path.realpath(folder))}
    homes.update(above for place in read for above in (Path(place), *Path(place).parents))

    def is_needed(place: Path) -> bool:
        decides = split_of(place.name) != WHOLE or place.name.lower() == "imagesets"
        has_labels = is_label_folder(place) or is_label_folder(place.parent)
        return (decides or has_labels) and may_hold_data(place) and place.parent.resolve() in homes

    notes: list[str] = []
    unread, kinds = [], (_holds_boxes, _is_list, _is_failed_export)
    for place, names in visible_files(folder, notes, is_needed):
        known = read[os.path.realpath(place)]
        others = (place / name for name in names if not (name in known or is_image_name(name)))
        unread += [str(path) for path in others if any(is_such(path) for is_such in kinds)]
        known.update(names)  # a link may lead here again
    return unread, as_problems(notes)


def _files_of(splits: Splits) -> Iterator[Path | str]:
    for name, split in splits.items():
        if name != "trainval" or "train" not in splits:
            with contextlib.suppress(UserError):  # which stops whoever reads that split
                yield from split.files()


def _by_folder(files: Iterable[Path | str]) -> dict[str, set[str]]:
    real, names = functools.cache(os.path.realpath), collections.defaultdict(set)
    for folder, name in map(os.path.split, map(str, files)):
        names[real(folder)].add(name)
    return names


def _is_failed_export(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".xml", ".csv", ".tsv") and is_blank(path)


def _is_list(path: Path) -> bool:
    """Whether it lists images, as a split's file does. Pascal VOC has lists for other tasks too."""
    is_other_task = path.parent.name.lower() in ("segmentation", "layout", "action")
    if path.suffix.lower() != ".txt" or is_other_task or is_blank(path):
        return False
    return bool(split_named(path.stem)) or lists_images(path)


def _holds_boxes(path: Path) -> bool:
    """In any tool's format, and under any name. One that cannot be opened goes by its suffix."""
    if is_record_name(path.name):
        return True
    try:
        text = glance(path).strip() if path.stat().st_size else ""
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

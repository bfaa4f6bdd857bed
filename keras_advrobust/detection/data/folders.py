"""Picks files and folders out of the one folder walk, without regard to letter case."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from keras_advrobust.detection.data.problems import Problem
from keras_advrobust.errors import UserError
from keras_advrobust.reading.folders import SYSTEM_FOLDERS, Listing, list_folder, visible_files
from keras_advrobust.reading.images import is_image_name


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

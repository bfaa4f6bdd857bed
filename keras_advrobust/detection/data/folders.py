"""Lists folders without regard to letter case, hidden files or permissions."""

import os
from pathlib import Path

from keras_advrobust.reading.images import is_image_name


def subfolders(folder: Path) -> list[Path]:
    return _entries(folder, is_folder=True)


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """The files with one of the lower-case suffixes, in any letter case."""
    return _entries(folder, is_folder=False, endings=suffixes)


def subfolder(folder: Path, name: str) -> Path | None:
    """The subfolder of that lower-case name in any letter case."""
    return next((child for child in subfolders(folder) if child.name.lower() == name), None)


def _entries(folder: Path, is_folder: bool, endings: tuple[str, ...] = ("",)) -> list[Path]:
    """Sorted, and without hidden ones. A folder that cannot be listed has none."""
    try:
        with os.scandir(folder) as entries:
            names = [
                entry.name
                for entry in entries
                if entry.name.lower().endswith(endings) and entry.is_dir() == is_folder
            ]
    except OSError:
        return []
    return [folder / name for name in sorted(names) if not name.startswith((".", "__MACOSX"))]


def image_names(folder: Path) -> list[str]:
    try:
        return sorted(filter(is_image_name, os.listdir(folder)))  # noqa: PTH208
    except OSError:
        return []

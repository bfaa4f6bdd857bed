"""Where a YOLO set keeps its images, labels and lists."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from keras_advrobust.detection.data.folders import (
    files_in,
    image_names,
    listing_fault,
    subfolder,
    subfolders,
)
from keras_advrobust.detection.data.label_files import starts_as_yolo
from keras_advrobust.detection.data.problems import Problem
from keras_advrobust.detection.data.raw_labels import tidy_name
from keras_advrobust.reading.limits import MAX_SMALL_FILE_BYTES
from keras_advrobust.reading.path_finder import folded
from keras_advrobust.reading.split_names import WHOLE, split_named, split_of
from keras_advrobust.reading.text_files import read_lines

_OTHER_TEXT = re.compile(r"(readme|licen[cs]e|notes|.*classes|_?labels)\.", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class YoloSet:
    root: Path
    splits: dict[str, list[Path]]  # image folders, which may be absent, images, and lists of them
    names: dict[int, str]  # empty if the set has none
    has_keypoints: bool = False
    config: Path | None = None  # the file that gives the names, if it is more than a list of them
    problems: Sequence[Problem] = ()


def is_label_file(folder: Path, name: str) -> bool:
    """A photo may be called train.jpg or classes.jpg, so such a name alone decides nothing."""
    if not name.lower().endswith(".txt"):
        return False
    base = name.rpartition("/")[2]
    return not (_OTHER_TEXT.match(base) or split_named(base[:-4])) or starts_as_yolo(folder / name)


def names_in(folder: Path) -> dict[int, str]:
    """The classes that a list in `folder` names, if there is one."""
    lists = files_in(folder, ".names", ".labels", "classes.txt")
    lists += [path for path in files_in(folder, "labels.txt") if path.name.lower() == "labels.txt"]
    return next(filter(None, (read_names(p) for p in lists if not starts_as_yolo(p))), {})


def read_names(path: Path) -> dict[int, str]:
    return dict(enumerate(tidy_name(line) for _, line in read_lines(path, MAX_SMALL_FILE_BYTES)))


def images_of(folder: Path) -> Path:
    """A split's folder may hold its images, or `images` and `labels`."""
    if subfolder(folder, "labels") is None or image_names(folder):
        return folder
    return subfolder(folder, "images") or subfolder(folder, "JPEGImages") or folder / "images"


def labels_of(images: Path) -> Path:
    """The labels of a/images/b lie in a/labels/b, or else beside the images."""
    for place in images, *images.parents:
        if place.name.lower() in ("images", "jpegimages"):
            twin = (subfolder(place.parent, "labels") or place) / images.relative_to(place)
            if os.path.isdir(twin):  # noqa: PTH112
                return twin
    return images


def locate(written: str, bases: Sequence[Path]) -> Path | None:
    """The file or folder that a path from another computer or working folder stands for.

    Its leading folders are dropped one by one, but never the one that names its split.
    """
    for base in bases:
        if _exists(path := base / written.replace("\\", "/")):
            return path
    parts = [part for part in PureWindowsPath(written).parts if part != ".."]
    # Further up, such a word is a user's or a project's name.
    named = [
        index
        for index, part in enumerate(parts)
        if split_of(part) != WHOLE
        and (
            index >= len(parts) - 2
            or "images" in map(str.lower, parts[max(index - 1, 0) : index + 2])
        )
    ]
    for start in range(named[-1] + 1 if named else len(parts)):
        for base in bases:
            if (found := _descend(base, parts[start:])) and _exists(found):
                return found
    return None


def _exists(path: Path) -> bool:
    """An export without its images still has their labels."""
    # Unlike Path.exists, this is False for a name that is too long.
    return os.path.exists(path) or os.path.exists(labels_of(path))  # noqa: PTH110


def _descend(folder: Path, parts: Sequence[str]) -> Path | None:
    """Joins the parts, each in the letter case that the disk has."""
    if PureWindowsPath(parts[0]).anchor:
        return None
    return functools.reduce(_child, parts, folder)


def _child(folder: Path, name: str) -> Path:
    # The first test spares the listing of what may be thousands of siblings.
    if os.path.lexists(folder / name) or listing_fault(folder):
        return folder / name
    children = subfolders(folder) + files_in(folder, ".txt", ".names", ".labels")
    return next((child for child in children if folded(child.name) == folded(name)), folder / name)

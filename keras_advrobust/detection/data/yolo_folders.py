"""Where a YOLO set keeps its images, labels and lists."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from keras_advrobust.detection.data.folders import files_in, subfolder, subfolders
from keras_advrobust.reading.path_finder import folded
from keras_advrobust.reading.split_names import WHOLE, split_named, split_of

_OTHER_TEXT = re.compile(r"\.|(readme|licen[cs]e|_?classes|_?labels)\.", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class YoloSet:
    root: Path
    splits: dict[str, list[Path]]  # image folders, which may be absent, and lists of images
    names: dict[int, str]  # empty if the set has none
    has_keypoints: bool = False


def is_label_name(name: str) -> bool:
    return name.lower().endswith(".txt") and not (_OTHER_TEXT.match(name) or split_named(name[:-4]))


def labels_of(images: Path) -> Path:
    """The labels of a/images/b lie in a/labels/b, or else beside the images."""
    for place in images, *images.parents:
        if place.name.lower() in ("images", "jpegimages"):
            twin = (subfolder(place.parent, "labels") or place) / images.relative_to(place)
            if twin.is_dir():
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
    named = [index for index, part in enumerate(parts) if split_of(part) != WHOLE]
    for start in range(named[-1] + 1 if named else len(parts)):
        for base in bases:
            if (found := _descend(base, parts[start:])) and _exists(found):
                return found
    return None


def _exists(path: Path) -> bool:
    """An export without its images still has their labels."""
    try:
        return path.exists() or labels_of(path).exists()
    except OSError:  # a name that is too long
        return False


def _descend(folder: Path, parts: Sequence[str]) -> Path | None:
    """Joins the parts, each in the letter case that the disk has."""
    if PureWindowsPath(parts[0]).anchor:
        return None
    return functools.reduce(_child, parts, folder)


def _child(folder: Path, name: str) -> Path:
    if os.path.lexists(folder / name):  # without listing what may be thousands of siblings
        return folder / name
    children = subfolders(folder) + files_in(folder, ".txt", ".names", ".labels")
    return next((child for child in children if folded(child.name) == folded(name)), folder / name)

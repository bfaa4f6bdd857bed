"""Finds a YOLO set's splits and classes from a data.yaml, a Darknet .data file or its folders."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from keras_advrobust.detection.data.image_search import base_name, stem_of
from keras_advrobust.detection.data.label_files import lists_images, starts_as_yolo
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.folders import (
    files_in,
    files_under,
    find_subfolder,
    is_system_folder,
    listing_error,
    subfolders,
)
from keras_advrobust.io.images import image_names, is_image_name
from keras_advrobust.io.limits import MAX_SMALL_FILE_BYTES
from keras_advrobust.io.names import clean_name, fold_case
from keras_advrobust.io.problems import Problem, WithProblems
from keras_advrobust.io.split_names import SPLITS, UNSPLIT, guess_split, parse_split
from keras_advrobust.io.text import normalize_number, open_text, read_lines

_OTHER_TEXT = re.compile(r"(readme|licen[cs]e|notes|.*classes|_?labels)\.", re.IGNORECASE)
CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_NO_VALUE = ("", "~", "null", "none")


@dataclasses.dataclass(frozen=True)
class YoloSet:
    root: Path
    splits: dict[str, list[Path]]  # image folders (which may be absent), images or list files
    names: dict[int, str]  # empty if the set has none
    has_keypoints: bool = False
    config: Path | None = None  # the data.yaml or .data file, if any
    problems: Sequence[Problem] = ()


def find_config(folder: Path) -> Path | None:
    """The folder's file that names classes. Other YAML files there hold a trainer's settings."""
    configs = [
        path
        for path in files_in(folder, *CONFIG_SUFFIXES)
        if path.stat().st_size <= MAX_SMALL_FILE_BYTES
        and re.search(rb"(?i)\bnames\W*[:=]", path.read_bytes().replace(b"\0", b""))
    ]
    configs = [path for path in configs if path.name.lower() == "data.yaml"] or configs
    if len(configs) > 1:
        raise UserError(f"Several files could be meant: {first_few(configs)}. Give one of them.")
    return configs[0] if configs else None


def read_config(path: Path) -> YoloSet:
    settings = _read_settings(path)
    keys = {split: [key for key in settings if parse_split(key) == split] for split in SPLITS}
    if any(keys.values()):
        keys["train"].append("default")  # CVAT's name for what is in no subset
    texts = {
        split: [t for key in keys[split] for t in _paths(settings, key, path)] for split in keys
    }
    bases, problems = _base_folders(path, _paths(settings, "path", path), texts["train"])
    find = functools.cache(lambda text: locate_path(text, bases))

    def source_of(text: str) -> Path | None:
        if not is_image_name(name := base_name(text)):
            return find(text)
        folder = find(text.removesuffix(name))
        return folder and folder / name

    splits: dict[str, list[Path]] = {}
    for split, written in texts.items():
        sources = list(filter(None, map(source_of, written)))
        if absent := [text for text in written if not source_of(text)]:
            message = f"{path} gives {first_few(absent)} for {split}, which cannot be found"
            if sources or split == "train":
                raise UserError(f"{message}. Write paths from {path.parent}.")
            # Roboflow lists empty splits.
            problems.append(Problem(message, hint="The set is read without it."))
        elif sources and sources in splits.values():
            text = f"{path} repeats another split's images for {split}, which is left out"
            problems.append(Problem(text))
        elif sources:
            splits[split] = sources
    if not splits:
        splits = _splits_of_folders(path.parent)
    if not splits:
        raise UserError(f"{path} names no images. Add a line such as: train: images/train")
    first = next(iter(splits.values()))[0]
    root = next((base for base in bases if first.is_relative_to(base)), path.parent)
    names = _class_names(settings, path)
    return YoloSet(root, splits, names, "kpt_shape" in settings, path, problems)


def infer_from_folders(folder: Path, parts: Sequence[Path] = ()) -> YoloSet | None:
    """The set in a folder with no config, as Label Studio, labelImg and Roboflow write it.

    `parts` are subfolders that make one set together.
    """
    splits = {UNSPLIT: list(parts)} if parts else _splits_of_folders(folder)
    if not splits:
        return None
    labels = find_subfolder(folder, "labels") or folder
    for place in labels, folder, folder.resolve().parent:
        if listing_error(place):
            continue
        if names := read_class_list(place):
            return YoloSet(folder, splits, names)
        if config := find_config(place):
            settings = _read_settings(config)
            names = _class_names(settings, config)
            return YoloSet(folder, splits, names, "kpt_shape" in settings, config)
    return YoloSet(folder, splits, {})


def is_label_file(folder: Path, name: str) -> bool:
    """train.txt or classes.txt may be a photo's labels, so such files are judged by content."""
    if not name.lower().endswith(".txt"):
        return False
    base = name.rpartition("/")[2]
    return not (_OTHER_TEXT.match(base) or parse_split(base[:-4])) or starts_as_yolo(folder / name)


def read_class_list(folder: Path) -> dict[int, str]:
    """The classes in the folder's classes.txt or a similar file. Empty if there is none."""
    lists = files_in(folder, ".names", ".labels", "classes.txt")
    lists += [path for path in files_in(folder, "labels.txt") if path.name.lower() == "labels.txt"]
    return next(filter(None, (_read_names(p) for p in lists if not starts_as_yolo(p))), {})


def image_folder_of(folder: Path) -> Path:
    """A split's folder may hold its images, or `images` and `labels`."""
    if find_subfolder(folder, "labels") is None or image_names(folder):
        return folder
    return (
        find_subfolder(folder, "images")
        or find_subfolder(folder, "JPEGImages")
        or folder / "images"
    )


def label_folder_of(images: Path) -> Path:
    """The labels of a/images/b lie in a/labels/b, or else beside the images."""
    for place in images, *images.parents:
        if place.name.lower() in ("images", "jpegimages"):
            twin = (find_subfolder(place.parent, "labels") or place) / images.relative_to(place)
            if os.path.isdir(twin):  # noqa: PTH112
                return twin
    return images


def locate_path(written: str, bases: Sequence[Path]) -> Path | None:
    """Resolves a path that was written on another computer or for another working folder.

    Its leading folders are dropped one by one, but never the one that names its split.
    """
    for base in bases:
        if _exists(path := base / written.replace("\\", "/")):
            return path
    parts = [part for part in PureWindowsPath(written).parts if part != ".."]
    # Higher in the path, a word such as "dev" is more likely a user's or a project's name.
    named = [
        index
        for index, part in enumerate(parts)
        if guess_split(part) != UNSPLIT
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


def _read_names(path: Path) -> dict[int, str]:
    return dict(enumerate(clean_name(line) for _, line in read_lines(path, MAX_SMALL_FILE_BYTES)))


def _exists(path: Path) -> bool:
    """An export without its images still has their labels."""
    # Unlike Path.exists, this is False for a name that is too long.
    return os.path.exists(path) or os.path.exists(label_folder_of(path))  # noqa: PTH110


def _descend(folder: Path, parts: Sequence[str]) -> Path | None:
    """Joins the parts, each in the letter case that the disk has."""
    if PureWindowsPath(parts[0]).anchor:
        return None
    return functools.reduce(_child, parts, folder)


def _child(folder: Path, name: str) -> Path:
    # The first test spares the listing of what may be thousands of siblings.
    if os.path.lexists(folder / name) or listing_error(folder):
        return folder / name
    children = subfolders(folder) + files_in(folder, ".txt", ".names", ".labels")
    return next((x for x in children if fold_case(x.name) == fold_case(name)), folder / name)


def _base_folders(
    config: Path, stated: Sequence[str], training: Sequence[str]
) -> WithProblems[list[Path]]:
    """The folders from which the config's paths may start, likeliest first.

    Its `path` was often written on another computer, or before the set was copied.
    """
    home = config.parent
    if not stated:
        return [home], []
    given = home / os.path.expanduser(stated[0].replace("\\", "/"))  # noqa: PTH111
    exists = os.path.isdir(given)  # noqa: PTH112
    if exists and not given.resolve().is_relative_to(home.resolve()):
        inner = [text for text in training if not text.startswith(("/", ".."))]
        if inner and all(os.path.exists(home / text) for text in inner):  # noqa: PTH110
            if any(os.path.exists(given / text) for text in inner):  # noqa: PTH110
                text = f"{config} has the path {stated[0]}, but the set beside the file is read"
                return [home], [Problem(text, hint="To read the other, give its folder instead.")]
            return [home], []
    written = PureWindowsPath(stated[0])
    parts = [part for part in written.parts if part not in ("..", written.anchor)]
    # Its last folders may lie beside the config, or the config may lie inside them or next to them.
    tails = [Path(*parts[start:]) for start in range(len(parts))]
    places = [place / tail for place in (home, *home.resolve().parents[:2]) for tail in tails]
    return [given] * exists + [home, *filter(os.path.isdir, places)], []


def _splits_of_folders(folder: Path) -> dict[str, list[Path]]:
    images = find_subfolder(folder, "images") or find_subfolder(folder, "jpegimages")
    labels = find_subfolder(folder, "labels")
    if labels is not None:
        images = images or folder / "images"
        parts = [x for x in subfolders(labels) if not is_system_folder(x) and _has_label_files(x)]
        has_labels = _has_label_files(labels)
    else:
        images = images or folder
        children = subfolders(images) if images != folder and not listing_error(images) else []
        parts = [part for part in children if _is_labelled(part)]
        if not (parts or _is_labelled(images)):
            images = folder  # the labels may lie above an images folder
        has_labels = bool(parts or _is_labelled(images))
    if not has_labels:
        return {}
    splits: dict[str, list[Path]] = {}
    if any(guess_split(part.name) != UNSPLIT for part in parts):
        for part in parts:
            split = guess_split(part.name)
            splits.setdefault("train" if split == UNSPLIT else split, []).append(images / part.name)
    return splits or _split_lists(folder) or {UNSPLIT: [images]}


def _split_lists(folder: Path) -> dict[str, list[Path]]:
    """Names such as train2017.txt count where there is no train.txt."""
    stems = set(map(stem_of, image_names(folder)))
    exact: dict[str, list[Path]] = {}
    loose: dict[str, list[Path]] = {}
    for path in files_in(folder, ".txt"):
        if path.stem in stems or (split := guess_split(path.stem)) not in SPLITS:
            continue
        if parse_split(path.stem) and not starts_as_yolo(path):
            exact.setdefault(split, []).append(path)
        elif lists_images(path):
            loose.setdefault(split, []).append(path)
    return loose | exact


def _has_label_files(labels: Path) -> bool:
    return any(is_label_file(labels, name) for name in files_under(labels))


def _is_labelled(folder: Path) -> bool:
    """Whether label files lie beside their images, or came without them."""
    if listing_error(folder):  # `find_unread_files` reports it
        return False
    texts = [path for path in files_in(folder, ".txt") if is_label_file(folder, path.name)]
    stems = set(map(stem_of, image_names(folder)))
    return any(path.stem in stems for path in texts) or any(map(starts_as_yolo, texts[:10]))


def _read_settings(path: Path) -> dict[str, Any]:
    """Every value is text, so that classes such as `no` and `007` keep their names."""
    if path.suffix.lower() == ".data":
        pairs = (
            line.partition(" #")[0].partition("=")
            for _, line in read_lines(path, MAX_SMALL_FILE_BYTES)
        )
        return {key.strip().lower(): value.strip().strip("\"'") for key, _, value in pairs}
    try:
        with open_text(path, MAX_SMALL_FILE_BYTES) as file:
            settings = yaml.load(file, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise UserError(
            f"{path} is not valid YAML: {reason}. Indent with spaces, and put a path with "
            "backslashes in single quotes."
        ) from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} is not a YOLO data file: it needs train and names.")
    return {key.strip().lower(): value for key, value in settings.items()}


def _paths(settings: dict[str, Any], key: str, path: Path) -> list[str]:
    value = settings.get(key, [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in values):
        raise UserError(f"In {path}, {key} must be a path or a list of paths.")
    return [text.strip() for text in values if text.strip().lower() not in _NO_VALUE]


def _class_names(settings: dict[str, Any], path: Path) -> dict[int, str]:
    stated = settings.get("names") or []
    if isinstance(stated, str):
        file = locate_path(stated, [path.parent])
        if file is None or not file.is_file():
            raise UserError(f"{path} takes its class names from {stated}, which does not exist.")
        names = _read_names(file)
    else:
        pairs = stated.items() if isinstance(stated, dict) else enumerate(stated)
        texts = {normalize_number(str(key).strip()): name for key, name in pairs}
        if not all(key.isdecimal() and isinstance(name, str) for key, name in texts.items()):
            raise UserError(f"In {path}, names must be a list, or lines such as '0: person'.")
        names = dict(sorted((int(key), clean_name(name)) for key, name in texts.items()))
    count = settings.get("nc") or settings.get("classes")
    if names and isinstance(count, str) and normalize_number(count.strip()) != str(len(names)):
        raise UserError(f"{path} speaks of {count} classes, but {len(names)} are named.")
    return names

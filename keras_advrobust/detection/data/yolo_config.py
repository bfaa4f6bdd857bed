"""Reads what describes a YOLO set: a data.yaml, Darknet's .data file, or only its folders."""

import re
from pathlib import Path
from typing import Any

import yaml

from keras_advrobust.detection.data.folders import files_in, image_names, subfolder, subfolders
from keras_advrobust.detection.data.image_search import stem_of
from keras_advrobust.detection.data.raw_labels import tidy_name
from keras_advrobust.detection.data.yolo_folders import YoloSet, is_label_name, locate
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.reading.limits import MAX_SMALL_FILE_BYTES
from keras_advrobust.reading.split_names import SPLITS, WHOLE, split_named, split_of
from keras_advrobust.reading.text_files import open_text, plain_number, read_lines
from keras_advrobust.terminal import log

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_NO_VALUE = ("", "~", "null", "none")


def find_config(folder: Path) -> Path | None:
    """The folder's file that names classes and splits. Others hold a trainer's settings."""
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
    settings = _settings(path)
    root = path.parent
    bases = [root / text.replace("\\", "/") for text in _texts(settings, "path", path)] + [root]
    splits: dict[str, list[Path]] = {}
    for split in SPLITS:
        written = [
            w for key in settings if split_named(key) == split for w in _texts(settings, key, path)
        ]
        sources = [source for text in written if (source := locate(text, bases))]
        if len(sources) < len(written):
            message = f"{path} gives {first_few(written)} for {split}, which cannot be found."
            if sources or split == "train":
                raise UserError(f"{message} Write paths from {root}.")
            log.warning(f"{message} The set is read without it.")  # Roboflow lists empty splits
        elif sources and sources in splits.values():
            log.warning(f"{path} repeats another split's images for {split}, which is left out.")
        elif sources:
            splits[split] = sources
    if not splits:
        splits = _splits_of_folders(root)
    if not splits:
        raise UserError(f"{path} names no images. Add a line such as: train: images/train")
    return YoloSet(root, splits, _names(settings, path), "kpt_shape" in settings)


def plain_yolo_set(folder: Path) -> YoloSet | None:
    """The set in a folder with no config, as Label Studio, labelImg and Roboflow write it."""
    splits = _splits_of_folders(folder)
    if not splits:
        return None
    labels = subfolder(folder, "labels") or folder
    for place in labels, folder, folder.resolve().parent:
        if lists := files_in(place, ".names", ".labels", "classes.txt"):
            return YoloSet(folder, splits, _read_names(lists[0]))
        if config := find_config(place):
            settings = _settings(config)
            return YoloSet(folder, splits, _names(settings, config), "kpt_shape" in settings)
    return YoloSet(folder, splits, {})


def _splits_of_folders(folder: Path) -> dict[str, list[Path]]:
    images = subfolder(folder, "images") or subfolder(folder, "jpegimages")
    labels = subfolder(folder, "labels")
    if labels is not None:
        images = images or folder / "images"
        parts = [part for part in subfolders(labels) if _label_stems(part)]
        has_labels = bool(parts or _label_stems(labels))
    else:
        images = images or folder
        parts = [part for part in subfolders(images) if images != folder and _is_labelled(part)]
        has_labels = bool(parts or _is_labelled(images))
    if not has_labels:
        return {}
    lists = {
        split: [path] for path in files_in(folder, ".txt") if (split := split_named(path.stem))
    }
    splits: dict[str, list[Path]] = {}
    if any(split_of(part.name) != WHOLE for part in parts):
        for part in parts:
            split = split_of(part.name)
            splits.setdefault("train" if split == WHOLE else split, []).append(images / part.name)
    return splits or lists or {WHOLE: [images]}


def _label_stems(folder: Path) -> set[str]:
    return {path.stem for path in files_in(folder, ".txt") if is_label_name(path.name)}


def _is_labelled(folder: Path) -> bool:
    stems = _label_stems(folder)
    return bool(stems) and not stems.isdisjoint(map(stem_of, image_names(folder)))


def _settings(path: Path) -> dict[str, Any]:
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


def _texts(settings: dict[str, Any], key: str, path: Path) -> list[str]:
    value = settings.get(key, [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in values):
        raise UserError(f"In {path}, {key} must be a path or a list of paths.")
    return [text.strip() for text in values if text.strip().lower() not in _NO_VALUE]


def _names(settings: dict[str, Any], path: Path) -> dict[int, str]:
    stated = settings.get("names") or []
    if isinstance(stated, str):
        file = locate(stated, [path.parent])
        if file is None or not file.is_file():
            raise UserError(f"{path} takes its class names from {stated}, which does not exist.")
        names = _read_names(file)
    else:
        pairs = stated.items() if isinstance(stated, dict) else enumerate(stated)
        texts = {plain_number(str(key).strip()): name for key, name in pairs}
        if not all(key.isdecimal() and isinstance(name, str) for key, name in texts.items()):
            raise UserError(f"In {path}, names must be a list, or lines such as '0: person'.")
        names = dict(sorted((int(key), tidy_name(name)) for key, name in texts.items()))
    count = settings.get("nc") or settings.get("classes")
    if names and isinstance(count, str) and plain_number(count.strip()) != str(len(names)):
        raise UserError(f"{path} speaks of {count} classes, but {len(names)} are named.")
    return names


def _read_names(path: Path) -> dict[int, str]:
    return dict(enumerate(tidy_name(line) for _, line in read_lines(path, MAX_SMALL_FILE_BYTES)))

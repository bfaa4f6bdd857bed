"""Reads labels, splits and patients from the names of folders."""

import collections
import dataclasses
import os
import re
from pathlib import Path

from keras_advrobust.classification.data.formats.base import IndexEntry
from keras_advrobust.classification.data.inputs import find_inputs
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.folders import SYSTEM_FOLDERS, list_folder
from keras_advrobust.io.split_names import split_named

_Placed = tuple[Path, IndexEntry | None]


def read_class_folders(root: Path, problems: list[str]) -> list[IndexEntry]:
    """Reads `[split/]class/[patient/]input` or `class/split/[patient/]input`."""
    if root.is_dir():
        root = root / "studies" if _is_mosmed(root) else root
        _require_readable(root)
    placed = _without_masks([_place(path, root) for path in find_inputs(root, problems)], problems)
    has_splits = any(entry and entry.split for _, entry in placed)
    kept = [entry for _, entry in placed if entry and (entry.split or not has_splits)]
    if not kept:
        files = list_folder(root).files
        indexes = first_few([root / name for name in files if name.endswith(".csv")])
        raise UserError(
            f"{root} has no class folders. Put each class's scans in a folder named after it, "
            f"or give the path of a CSV index{f': {indexes}' if indexes else '.'}"
        )
    kept_paths = {entry.path for entry in kept}
    if strays := [path for path, _ in placed if path not in kept_paths]:
        problems.append(
            f"{len(strays)} inputs lie outside the {'split and ' if has_splits else ''}class "
            f"folders and are left out: {first_few(strays)}."
        )
    return _keep_plausible_patients(kept, problems)


def _is_mosmed(root: Path) -> bool:
    """Its masks lie beside `studies`."""
    names = list_folder(root / "studies").folders if "studies" in list_folder(root).folders else []
    return any(re.fullmatch("CT-[0-4]", name) for name in names)


def _require_readable(root: Path) -> None:
    """Without one of its split or class folders, a set would pass for another."""
    names = _subfolders(root)
    splits = [name for name in names if split_named(name)]
    for name in splits or names:
        for inner in _subfolders(root / name):
            if splits or split_named(inner):
                list_folder(root / name / inner)


def _subfolders(folder: Path) -> list[str]:
    listing = list_folder(folder)
    for name in filter(split_named, listing.files):
        if not os.path.exists(folder / name):  # noqa: PTH110
            raise UserError(f"The link {folder / name} leads nowhere. Mend it or remove it.")
    return [name for name in listing.folders if name.casefold() not in SYSTEM_FOLDERS]


def _place(path: Path, root: Path) -> _Placed:
    folders = list(path.relative_to(root).parts[:-1])
    if path.is_dir() and path != root and all(map(split_named, folders)):
        folders.append(path.name)  # a class folder that is itself one DICOM series
    split = None
    for depth, name in enumerate(folders[:2]):
        if split := split_named(name):
            del folders[depth]
            break
    if not folders:
        return path, None
    patient = folders[1] if len(folders) > 1 else None
    return path, IndexEntry(path, folders[0], str(path.parent if patient else path), patient, split)


def _without_masks(placed: list[_Placed], problems: list[str]) -> list[_Placed]:
    masks = {
        path
        for path, entry in placed
        if entry and str(entry.patient).casefold() in ("mask", "masks")
    }
    if masks:
        problems.append(f"{len(masks)} masks are left out: {first_few(sorted(masks), 1)}.")
    return [(path, entry) for path, entry in placed if path not in masks]


def _keep_plausible_patients(entries: list[IndexEntry], problems: list[str]) -> list[IndexEntry]:
    """A class's only subfolder, such as `images`, is no patient."""
    subfolders = collections.defaultdict(set)
    for entry in entries:
        if entry.patient:
            subfolders[entry.label].add(entry.patient)
    entries = [
        entry
        if len(subfolders[entry.label]) > 1
        else dataclasses.replace(entry, patient=None, study=str(entry.path))
        for entry in entries
    ]
    if patients := sorted({entry.patient for entry in entries if entry.patient}):
        problems.append(
            f"The folders inside the class folders are taken as patients: {first_few(patients)}. "
            "If they are not, list the scans in a CSV index."
        )
    return entries

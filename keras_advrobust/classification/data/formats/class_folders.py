"""Reads labels, splits and patients from the names of folders."""

import collections
import dataclasses
import os
import re
from pathlib import Path

from keras_advrobust.classification.data.formats.base import IndexEntry
from keras_advrobust.classification.data.inputs import find_inputs
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.folders import is_system_folder, list_folder
from keras_advrobust.io.problems import Problem, WithProblems
from keras_advrobust.io.split_names import parse_split


def read_class_folders(root: Path) -> WithProblems[list[IndexEntry]]:
    """Reads `[split/]class/[patient/]input` or `class/split/[patient/]input`."""
    if root.is_dir():
        root = root / "studies" if _is_mosmed(root) else root
        _require_readable(root)
    paths, problems = find_inputs(root)
    parsed = {path: _parse_path(path, root) for path in paths}
    masks = [path for path, entry in parsed.items() if entry and _is_mask(entry)]
    if masks:
        problems.append(Problem(f"{len(masks)} masks are left out", list(map(str, masks))))
    for path in masks:
        del parsed[path]
    has_splits = any(entry and entry.split for entry in parsed.values())
    kept = [entry for entry in parsed.values() if entry and (entry.split or not has_splits)]
    if not kept:
        files = list_folder(root).files
        indexes = first_few([root / name for name in files if name.endswith(".csv")])
        raise UserError(
            f"{root} has no class folders. Put each class's scans in a folder named after it, "
            f"or give the path of a CSV index{f': {indexes}' if indexes else '.'}"
        )
    kept_paths = {entry.path for entry in kept}
    if outside := [str(path) for path in parsed if path not in kept_paths]:
        folders = "split and class folders" if has_splits else "class folders"
        text = f"{len(outside)} inputs lie outside the {folders} and are left out"
        problems.append(Problem(text, outside))
    entries = _keep_plausible_patients(kept)
    if patients := sorted({entry.patient for entry in entries if entry.patient}):
        text = "The folders inside the class folders are taken as patients"
        problems.append(Problem(text, patients, "If they are not, list the scans in a CSV index."))
    return entries, problems


def _is_mosmed(root: Path) -> bool:
    """MosMed keeps its class folders in `studies`, with a folder of masks beside that."""
    names = list_folder(root / "studies").folders if "studies" in list_folder(root).folders else []
    return any(re.fullmatch("CT-[0-4]", name) for name in names)


def _require_readable(root: Path) -> None:
    """An unreadable split or class folder is an error: skipping it would change the data set."""
    names = _subfolders(root)
    splits = [name for name in names if parse_split(name)]
    for name in splits or names:
        for inner in _subfolders(root / name):
            if splits or parse_split(inner):
                list_folder(root / name / inner)


def _subfolders(folder: Path) -> list[str]:
    listing = list_folder(folder)
    for name in filter(parse_split, listing.files):
        if not os.path.exists(folder / name):  # noqa: PTH110
            raise UserError(f"The link {folder / name} leads nowhere. Mend it or remove it.")
    return [name for name in listing.folders if not is_system_folder(folder / name)]


def _parse_path(path: Path, root: Path) -> IndexEntry | None:
    folders = list(path.relative_to(root).parts[:-1])
    if path.is_dir() and path != root and all(map(parse_split, folders)):
        folders.append(path.name)  # a class folder that is itself one DICOM series
    split = None
    for depth, name in enumerate(folders[:2]):
        if split := parse_split(name):
            del folders[depth]
            break
    if not folders:
        return None
    patient = folders[1] if len(folders) > 1 else None
    return IndexEntry(path, folders[0], str(path.parent if patient else path), patient, split)


def _is_mask(entry: IndexEntry) -> bool:
    return str(entry.patient).casefold() in ("mask", "masks")


def _keep_plausible_patients(entries: list[IndexEntry]) -> list[IndexEntry]:
    """If a class has only one subfolder, such as `images`, that is not a patient."""
    patients = collections.defaultdict(set)
    for entry in entries:
        if entry.patient:
            patients[entry.label].add(entry.patient)
    return [
        entry
        if len(patients[entry.label]) > 1
        else dataclasses.replace(entry, patient=None, study=str(entry.path))
        for entry in entries
    ]

"""Finds the images, volume files and DICOM series under a path, or in a CSV index."""

import collections
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from keras_advrobust.classification.data.formats import dicom, nifti, scan_kinds
from keras_advrobust.classification.data.formats.csv_index import INDEX_SUFFIXES, listed_paths
from keras_advrobust.classification.data.formats.nifti import is_nifti
from keras_advrobust.classification.data.formats.scan_kinds import AXIAL, Kind
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.folders import SYSTEM_FOLDERS, visible_files
from keras_advrobust.io.images import IMAGE_SUFFIXES

TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
INPUT_KINDS = "PNG, JPEG or TIFF images, NIfTI volumes or DICOM files"


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES | TIFF_SUFFIXES


def is_volume(path: Path) -> bool:
    return not is_image(path) and (path.is_dir() or is_nifti(path) or dicom.is_dicom(path))


def find_inputs(path: Path, problems: list[str] | None = None) -> list[Path]:
    """The inputs at or under `path`, sorted, or those that it lists. `problems` names the rest."""
    problems = [] if problems is None else problems
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        return _in_folder(path, problems)
    if path.suffix.lower() in INDEX_SUFFIXES:
        return axial_inputs(listed_paths(path, problems), path, problems)
    return [path]


def axial_inputs(paths: Sequence[Path], index: Path, problems: list[str]) -> list[Path]:
    """The paths of an index, without its scouts, reports and the like."""
    kinds, contents = {}, {}
    for path in filter(is_volume, paths):
        if path.is_dir():
            try:
                contents[path] = dicom.sort_files(dicom.files_in(path))
            except UserError:
                continue  # reported with the other unreadable inputs, when all are read
        elif is_nifti(path):
            kinds[path] = nifti.kind_of(path)
        else:
            contents[path] = dicom.sort_files([path])
    for path, usable in _usable_series(contents).items():
        series, damaged = contents[path]
        if series and not usable and not damaged:
            kinds[path] = series[0].kind
    remarks = _remarks(kinds)
    inputs = [path for path in paths if kinds.get(path, AXIAL) == AXIAL]
    if not inputs:
        raise UserError(" ".join([f"{index} lists no axial CT slices.", *remarks]))
    problems += remarks
    return inputs


def _in_folder(root: Path, problems: list[str]) -> list[Path]:
    remarks: list[str] = []
    kinds, contents, others = {}, {}, []
    for folder, files in _users_files(root, remarks):
        dicom_files = []
        for file in files:
            if is_image(file):
                kinds[file] = AXIAL
            elif is_nifti(file):
                kinds[file] = nifti.kind_of(file)
            elif dicom.is_dicom(file):
                dicom_files.append(file)
            elif file.suffix.lower() != ".csv" and (file.suffix or os.path.exists(file)):  # noqa: PTH110
                others.append(file)  # the walk has named a link that leads nowhere
        contents[folder] = dicom.sort_files(dicom_files)
    kinds |= _dicom_kinds(contents)
    remarks += _remarks(kinds)
    inputs = sorted(path for path, kind in kinds.items() if kind == AXIAL)
    if not inputs:
        lack = "axial CT slices." if kinds else f"{INPUT_KINDS}. Check the path."
        raise UserError(" ".join([f"{root} holds no {lack}", *remarks]))
    problems += remarks
    if others:
        problems.append(
            f"{len(others)} files are not {INPUT_KINDS} and are left out: {first_few(others)}."
        )
    return inputs


def _users_files(root: Path, problems: list[str]) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder with its files, except the system's folders and predict's older pictures."""
    passed_over: set[Path] = set()
    for folder, names in visible_files(root, problems):
        if folder == root:
            yield folder, [folder / name for name in names]
        elif folder.parent in passed_over:
            passed_over.add(folder)
        elif folder.name.casefold() in SYSTEM_FOLDERS:
            passed_over.add(folder)
            problems.append(f"The folder {folder} belongs to the system. It is left out.")
        else:
            yield folder, [folder / name for name in names]


def _dicom_kinds(contents: Mapping[Path, dicom.Contents]) -> dict[Path, Kind]:
    """AXIAL for each input, be it a folder or a file, and its own kind for each other file."""
    kinds = {}
    for folder, usable in _usable_series(contents).items():
        if dicom.form_one_scan(usable):
            kinds[folder] = AXIAL  # the files that it leaves out are named when it is read
            continue
        series, damaged = contents[folder]
        kinds |= {file: each.kind for each in series for file in each.files}
        for each in usable:
            if len(each.files) == 1 or scan_kinds.is_axial(each.axes[:, 2]):
                kinds |= dict.fromkeys(each.files, AXIAL)
        kinds |= dict.fromkeys(damaged, AXIAL)  # and fails when it is read
    return kinds


def _usable_series(contents: Mapping[Path, dicom.Contents]) -> dict[Path, list[dicom.Series]]:
    """A study's series may lie in folders of their own, so all are judged together."""
    with_axial = dicom.studies_with_axial(
        each for part in contents.values() for each in part.series
    )
    return {
        path: [each for each in part.series if dicom.is_used(each, with_axial)]
        for path, part in contents.items()
    }


def _remarks(kinds: Mapping[Path, Kind]) -> list[str]:
    by_name = collections.defaultdict(list)
    for path, kind in kinds.items():
        if kind != AXIAL:
            by_name[kind.name].append(path)
    return [
        f"{len(paths)} inputs are not axial CT and are left out, each being {name}: "
        f"{first_few(sorted(paths))}."
        for name, paths in sorted(by_name.items())
    ]

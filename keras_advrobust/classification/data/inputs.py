"""Finds the images, volume files and DICOM series under a path, or in a CSV index."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path

from keras_advrobust.classification.data.formats import dicom, nifti, scan_kinds
from keras_advrobust.classification.data.formats.csv_index import INDEX_SUFFIXES, read_listed_paths
from keras_advrobust.classification.data.formats.nifti import is_nifti
from keras_advrobust.classification.data.formats.scan_kinds import AXIAL, ScanKind
from keras_advrobust.errors import UserError
from keras_advrobust.io.folders import list_input_files
from keras_advrobust.io.images import IMAGE_SUFFIXES
from keras_advrobust.io.problems import Problem, WithProblems

TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
INPUT_KINDS = "PNG, JPEG or TIFF images, NIfTI volumes or DICOM files"


def find_inputs(path: Path) -> WithProblems[list[Path]]:
    """The sorted inputs at or under `path`, or those that it lists. The rest are problems."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        return _find_in_folder(path)
    if path.suffix.lower() not in INDEX_SUFFIXES:
        return [path], []
    listed, problems = read_listed_paths(path)
    inputs, left_out = filter_axial(listed, path)
    return inputs, problems + left_out


def filter_axial(paths: Sequence[Path], index: Path) -> WithProblems[list[Path]]:
    """Drops the scouts, reports and other inputs of an index that are not axial CT."""
    kinds, contents = {}, {}
    for path in filter(is_volume, paths):
        if path.is_dir():
            try:
                contents[path] = dicom.sort_files(dicom.list_files(path))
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
    problems = _non_axial_problems(kinds)
    inputs = [path for path in paths if kinds.get(path, AXIAL) == AXIAL]
    if not inputs:
        raise UserError(" ".join([f"{index} lists no axial CT slices.", *map(str, problems)]))
    return inputs, problems


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES | TIFF_SUFFIXES


def is_volume(path: Path) -> bool:
    return not is_image(path) and (path.is_dir() or is_nifti(path) or dicom.is_dicom(path))


def _find_in_folder(root: Path) -> WithProblems[list[Path]]:
    files, problems = list_input_files(
        root,
        lambda file: is_image(file) or is_nifti(file) or dicom.is_dicom(file),
        INPUT_KINDS,
        label_suffixes=[".csv"],
        skip_system_folders=True,
    )
    kinds, dicom_files = {}, collections.defaultdict(list)
    for file in files:
        if is_image(file):
            kinds[file] = AXIAL
        elif is_nifti(file):
            kinds[file] = nifti.kind_of(file)
        else:
            dicom_files[file.parent].append(file)
    kinds |= _dicom_kinds({folder: dicom.sort_files(own) for folder, own in dicom_files.items()})
    problems += _non_axial_problems(kinds)
    inputs = sorted(path for path, kind in kinds.items() if kind == AXIAL)
    if not inputs:
        raise UserError(" ".join([f"{root} holds no axial CT slices.", *map(str, problems)]))
    return inputs, problems


def _dicom_kinds(contents: Mapping[Path, dicom.Contents]) -> dict[Path, ScanKind]:
    """AXIAL for each folder or file that is an input, and the kind of each other file."""
    kinds = {}
    for folder, usable in _usable_series(contents).items():
        if dicom.form_one_scan(usable):
            kinds[folder] = AXIAL  # its other files are reported when it is read
            continue
        series, damaged = contents[folder]
        kinds |= {file: each.kind for each in series for file in each.files}
        for each in usable:
            if len(each.files) == 1 or scan_kinds.is_axial(each.axes[:, 2]):
                kinds |= dict.fromkeys(each.files, AXIAL)
        kinds |= dict.fromkeys(damaged, AXIAL)  # so that reading them reports the damage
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


def _non_axial_problems(kinds: Mapping[Path, ScanKind]) -> list[Problem]:
    by_name = collections.defaultdict(list)
    for path, kind in sorted(kinds.items()):
        if kind != AXIAL:
            by_name[kind.name].append(str(path))
    return [
        Problem(f"{len(paths)} inputs are not axial CT and are left out, each being {name}", paths)
        for name, paths in sorted(by_name.items())
    ]

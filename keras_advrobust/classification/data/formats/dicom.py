"""Sorts DICOM files into series by their headers, and corrects ITK's multi-frame images."""

import collections
import dataclasses
import os
import struct
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.errors import BytesLengthException
from pydicom.multival import MultiValue

from keras_advrobust.classification.data.formats import scan_kinds
from keras_advrobust.classification.data.formats.base import open_with_itk
from keras_advrobust.classification.data.formats.scan_kinds import AXIAL, REFORMAT, ScanKind
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.folders import list_folder
from keras_advrobust.io.problems import Problem, WithProblems

READER = "GDCMImageIO"
_MAGIC, _MAGIC_OFFSET = b"DICM", 128
_FIRST_GROUPS = (b"\x02\0", b"\x08\0")  # a file without a preamble starts with one of these
_PATIENT_ID, _STUDY_UID, _SERIES_UID = "0010|0020", "0020|000d", "0020|000e"
_INSTANCE_NUMBER = "0020|0013"
_INDEX_NAME = "DICOMDIR"
_MAX_GAP_IN_SPACINGS = 1.5
PARSING_ERRORS = (
    BytesLengthException,
    EOFError,
    NotImplementedError,
    OSError,
    TypeError,
    ValueError,
    struct.error,
    zlib.error,
)


@dataclasses.dataclass(frozen=True)
class Series:
    """Files that can be stacked, in rising position along the slice normal, or a file alone."""

    files: list[Path]
    kind: ScanKind
    patient: str = ""
    study: str = ""
    size: tuple[int, ...] = (0, 0, 0)  # columns, rows and slices
    # [3, 3]: the directions of x, y and the slice normal, as columns
    axes: np.ndarray = dataclasses.field(default_factory=lambda: np.eye(3))
    positions: Sequence[float] = (0,)  # of the files, in millimetres along the normal


class Contents(NamedTuple):
    series: list[Series]  # longest first
    damaged: list[Path]


class _Header(NamedTuple):
    alone: Series  # the file as a series of its own
    series: tuple[object, ...]  # equal for the files that can be stacked
    instance: int = 0


def is_dicom(path: Path) -> bool:
    """Scanners write files with no suffix, or with a number for one, so this also looks inside."""
    if path.name.startswith(".") or not os.path.isfile(path):  # noqa: PTH113
        return False
    if path.suffix.lower() == ".dcm" or path.name.upper() == _INDEX_NAME:
        return True
    has_scanners_name = not path.suffix[1:].isalpha()
    try:
        with path.open("rb") as file:
            start = file.read(_MAGIC_OFFSET + len(_MAGIC))
    except OSError:
        return has_scanners_name  # so that reading it reports the error
    lacks_preamble = has_scanners_name and start[:2] in _FIRST_GROUPS and start[3:4] == b"\0"
    return lacks_preamble or start[_MAGIC_OFFSET:] == _MAGIC


def list_files(folder: Path) -> list[Path]:
    return [folder / name for name in list_folder(folder).files if is_dicom(folder / name)]


def sort_files(files: Iterable[Path]) -> Contents:
    groups, damaged = collections.defaultdict(list), []
    for file in files:
        if header := _read_header(file):
            groups[header.series].append(header)
        else:
            damaged.append(file)
    series = sorted(map(_stack_files, groups.values()), key=lambda each: -each.size[2])
    return Contents(series, damaged)


def main_series(folder: Path) -> WithProblems[Series]:
    """The folder's longest axial CT series."""
    series, damaged = sort_files(list_files(folder))
    usable = [each for each in series if each.kind == AXIAL]
    usable = usable or [each for each in series if each.kind.is_fallback]
    if not usable:
        raise UserError(
            f"{folder} holds no readable axial CT slices in DICOM files of its own. "
            "Give a folder that holds the files of one series."
        )
    if _count_studies(usable) > 1:
        raise UserError(
            f"{folder} holds readable DICOM images of {_count_studies(usable)} studies. "
            "Give a folder that holds the files of one series."
        )
    longest = usable[0]
    others = [(damaged, "unreadable")] if damaged else []
    others += [
        (each.files, "a shorter series" if each.kind == AXIAL else each.kind.name)
        for each in series
        if each is not longest
    ]
    problems = []
    if others:
        names = [first_few([file.name for file in files], 1) for files, _ in others]
        text = (
            f"{folder}: {sum(len(files) for files, _ in others)} files are not in its longest "
            f"axial series and are left out: {first_few(names, 10)} "
            f"({'; '.join(dict.fromkeys(reason for _, reason in others))})"
        )
        problems.append(Problem(text))
    steps = np.diff(longest.positions)
    if steps.size and (steps.min() == 0 or steps.max() > _MAX_GAP_IN_SPACINGS * np.median(steps)):
        text = f"{folder}: slices are {steps.min():g} to {steps.max():g} mm apart"
        problems.append(Problem(text, hint="Check that none is missing or repeated."))
    return longest, problems


def studies_with_axial(series: Iterable[Series]) -> set[object]:
    return {_study_of(each) for each in series if each.kind == AXIAL}


def is_used(series: Series, with_axial: set[object]) -> bool:
    """Whether it is axial CT, or a fallback in a study that has no axial series."""
    return series.kind == AXIAL or (series.kind.is_fallback and _study_of(series) not in with_axial)


def form_one_scan(series: Sequence[Series]) -> bool:
    """Whether the series are of one study, and the longest has several files."""
    return bool(series) and len(series[0].files) > 1 and _count_studies(series) == 1


def apply_frame_metadata(image: sitk.Image, path: Path, axes: np.ndarray) -> sitk.Image:
    """Gives each frame of a multi-frame file its own slope, intercept and position.

    ITK rescales every frame as it does the first, and assumes that the frames are in order.
    """
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        frames = header.get("PerFrameFunctionalGroupsSequence", [])
        rescales = [
            (float(item.RescaleSlope), float(item.RescaleIntercept))
            for frame in frames
            for item in frame.get("PixelValueTransformationSequence", [])
        ]
        positions = [
            axes[:, 2] @ np.array(item.ImagePositionPatient, float)
            for frame in frames
            for item in frame.get("PlanePositionSequence", [])
        ]
    except (AttributeError, TypeError, ValueError, OSError) as error:
        raise UserError(
            f"The frames of {path} are not described in full. Export it again."
        ) from error
    values = sitk.GetArrayFromImage(image)
    if len(rescales) == len(values) and len(set(rescales)) > 1:
        slopes, intercepts = np.array(rescales, np.float32).T[..., None, None]
        values = (values - intercepts[0]) / slopes[0] * slopes + intercepts
    direction = image.GetDirection()
    if len(positions) == len(values):
        values, direction = values[np.argsort(positions, kind="stable")], axes.ravel().tolist()
    corrected = sitk.GetImageFromArray(values, isVector=False)
    corrected.SetDirection(direction)
    return corrected


def _read_header(path: Path) -> _Header | None:
    """None for a damaged file."""
    try:
        reader = open_with_itk(path, READER)
    except RuntimeError:
        kind = _kind_without_image(path)
        return _Header(Series([path], kind), (kind,)) if kind else None

    def tag(key: str) -> str:
        return reader.GetMetaData(key).strip(" \0") if reader.HasMetaDataKey(key) else ""

    across, down, _ = np.reshape(reader.GetDirection(), (3, 3)).T
    axes = np.stack([across, down, np.cross(across, down)], axis=1)
    tags = {name: tag(key) for name, key in scan_kinds.TAGS.items()}
    kind = scan_kinds.dicom_kind(tags, axes[:, 2], reader.GetNumberOfComponents() > 1)
    size, patient, study = reader.GetSize(), tag(_PATIENT_ID), tag(_STUDY_UID)
    position = float(axes[:, 2] @ reader.GetOrigin())
    own_id = path if size[2] > 1 else tag(_SERIES_UID)
    return _Header(
        Series([path], kind, patient, study, size, axes, [position]),
        # Anonymisers empty the series id, and scouts may share it, so the rest counts too.
        series=(patient, study, own_id, kind, size, *axes.round(2).flat),
        instance=int(tag(_INSTANCE_NUMBER)) if tag(_INSTANCE_NUMBER).isdecimal() else 0,
    )


def _kind_without_image(path: Path) -> ScanKind | None:
    """The kind of a file in which ITK finds no image. None if it may be a damaged slice."""
    if path.name.upper() == _INDEX_NAME:
        return scan_kinds.REPORT
    try:
        header = pydicom.dcmread(path, force=True, specific_tags=list(scan_kinds.TAGS))
        values = {name: header.get(name) or "" for name in scan_kinds.TAGS}
        stored_as = header.file_meta.get("MediaStorageSOPClassUID") or ""
    except PARSING_ERRORS:
        return None
    tags = {
        name: "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value)
        for name, value in (values | {"SOPClassUID": values["SOPClassUID"] or stored_as}).items()
    }
    kind = scan_kinds.dicom_kind(tags)
    return None if kind == AXIAL or kind.is_fallback else kind


def _stack_files(headers: list[_Header]) -> Series:
    headers = sorted(headers, key=lambda header: (header.alone.positions[0], header.instance))
    first = headers[0].alone
    size = (*first.size[:2], first.size[2] * len(headers))
    is_shallow = first.kind.is_fallback and scan_kinds.is_thin_reformat(size, first.axes)
    return dataclasses.replace(
        first,
        files=[header.alone.files[0] for header in headers],
        kind=REFORMAT if is_shallow else first.kind,
        size=size,
        positions=[header.alone.positions[0] for header in headers],
    )


def _study_of(series: Series) -> object:
    """Where the id is emptied, series in folders side by side are taken to be of one study."""
    return series.patient, series.study or series.files[0].parent.parent


def _count_studies(series: Sequence[Series]) -> int:
    return len({(each.patient, each.study) for each in series})

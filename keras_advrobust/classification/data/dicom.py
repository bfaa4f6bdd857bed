"""Sorts the DICOM files of a folder into a series, from their headers alone."""

import collections
import dataclasses
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from keras_advrobust.errors import UserError, first_few

_MAGIC, _MAGIC_OFFSET = b"DICM", 128
_PATIENT_ID, _STUDY_UID, _SERIES_UID = "0010|0020", "0020|000d", "0020|000e"
_INSTANCE_NUMBER = "0020|0013"
_GAP_IN_SPACINGS = 1.5


@dataclasses.dataclass(frozen=True)
class Header:
    path: Path
    patient: str
    study: str
    series: tuple[object, ...]  # equal for the files that can be stacked
    axes: np.ndarray  # [3, 3]: the directions of x, y and the slice normal, as columns
    position: float  # millimetres along the normal
    instance: int


def is_dicom(path: Path) -> bool:
    """Scanners write files with no suffix, so this also looks inside."""
    if path.name.startswith(".") or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    if path.suffix.lower() == ".dcm":
        return True
    with path.open("rb") as file:
        file.seek(_MAGIC_OFFSET)
        return file.read(len(_MAGIC)) == _MAGIC


def read_header(path: Path) -> Header | None:
    """None for a damaged file, and for one that holds no image, such as a dose report."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO("GDCMImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        return None

    def tag(key: str) -> str:
        return reader.GetMetaData(key).strip(" \0") if reader.HasMetaDataKey(key) else ""

    across, down, _ = np.reshape(reader.GetDirection(), (3, 3)).T
    axes = np.stack([across, down, np.cross(across, down)], axis=1)
    is_whole_volume = reader.GetSize()[2] > 1
    # Anonymisers empty the series id, and scouts may share it, so the geometry counts too.
    series = (path if is_whole_volume else tag(_SERIES_UID), reader.GetSize(), *axes.round(2).flat)
    return Header(
        path,
        patient=tag(_PATIENT_ID),
        study=tag(_STUDY_UID),
        series=series,
        axes=axes,
        position=float(axes[:, 2] @ reader.GetOrigin()),
        instance=int(tag(_INSTANCE_NUMBER)) if tag(_INSTANCE_NUMBER).isdecimal() else 0,
    )


def form_one_scan(files: list[Path]) -> bool:
    """Whether the files hold a series of one study, rather than unrelated slices or volumes."""
    series = _group(list(filter(None, map(read_header, files))))
    return bool(series) and len(series[0]) > 1 and _count_studies(series) == 1


def main_series(folder: Path, problems: list[str]) -> list[Header]:
    """The folder's longest series, in rising position along the slice normal."""
    headers = {file: read_header(file) for file in sorted(folder.iterdir()) if is_dicom(file)}
    series = _group(list(filter(None, headers.values())))
    if not series or _count_studies(series) > 1:
        raise UserError(
            f"{folder} holds readable DICOM images of {_count_studies(series)} studies. "
            "Give a folder that holds the files of one series."
        )
    longest = sorted(series[0], key=lambda header: (header.position, header.instance))
    if others := sorted(headers.keys() - {header.path for header in longest}):
        problems.append(
            f"{folder}: {len(others)} files are unreadable or not in its longest series and are "
            f"left out: {first_few([file.name for file in others])}."
        )
    steps = np.diff([header.position for header in longest])
    if steps.size and (steps.min() == 0 or steps.max() > _GAP_IN_SPACINGS * np.median(steps)):
        problems.append(
            f"{folder}: slices are {steps.min():g} to {steps.max():g} mm apart. "
            "Check that none is missing or repeated."
        )
    return longest


def _group(headers: list[Header]) -> list[list[Header]]:
    """The series, longest first."""
    series = collections.defaultdict(list)
    for header in headers:
        series[header.patient, header.study, header.series].append(header)
    return sorted(series.values(), key=len, reverse=True)


def _count_studies(series: list[list[Header]]) -> int:
    return len({(first.patient, first.study) for first, *_ in series})

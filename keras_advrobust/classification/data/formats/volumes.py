"""Reads NIfTI and DICOM scans in Hounsfield units, all in one orientation."""

import dataclasses
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk

from keras_advrobust.classification.data.formats import dicom, nifti
from keras_advrobust.classification.data.formats.base import open_with_itk
from keras_advrobust.classification.data.formats.scan_kinds import AXIAL, not_axial_error
from keras_advrobust.errors import UserError
from keras_advrobust.io.limits import MAX_VOXELS
from keras_advrobust.io.problems import Problem

_PHOTOMETRIC = "0028|0004"


@dataclasses.dataclass(frozen=True)
class Volume:
    """Axial slices from feet to head, each with the patient's front up and right on the left."""

    hounsfield: np.ndarray  # [slices, height, width], of any numeric type
    patient: str | None
    problems: Sequence[Problem]


def read_volume(path: Path) -> Volume:
    """Reads a NIfTI file, a DICOM file or a folder with a DICOM series."""
    patient, problems = "", list[Problem]()
    if path.is_dir():
        series, problems = dicom.main_series(path)
        image, patient = _read_series(series, path), series.patient
    elif nifti.is_nifti(path):
        if (kind := nifti.kind_of(path)) != AXIAL:
            raise not_axial_error(path, kind)
        image = _read_file(path, nifti.READER)
    elif found := dicom.sort_files([path]).series:
        image, patient = _read_series(found[0], path), found[0].patient
    else:
        image = _read_file(path, dicom.READER)  # raises with ITK's reason
    hounsfield = sitk.GetArrayFromImage(sitk.DICOMOrient(image, "LPS"))
    if hounsfield.min() >= 0:
        text = f"{path} has no value below 0, though air is -1000 HU"
        hint = "It may be a mask, or not in Hounsfield units, and then the window does not suit it."
        problems.append(Problem(text, hint=hint))
    return Volume(hounsfield, patient or None, problems)


def _read_series(series: dicom.Series, path: Path) -> sitk.Image:
    if not dicom.is_used(series, set()):
        raise not_axial_error(path, series.kind)
    # File by file, since each has its own slope and intercept, and so its own pixel type.
    images = (_read_file(file, dicom.READER) for file in series.files)
    if len(series.files) < series.size[2]:
        return dicom.apply_frame_metadata(next(images), series.files[0], series.axes)
    slices = np.concatenate(list(map(sitk.GetArrayFromImage, images)))
    image = sitk.GetImageFromArray(slices, isVector=False)
    image.SetDirection(series.axes.ravel().tolist())
    return image


def _read_file(path: Path, reader: str) -> sitk.Image:
    try:
        path.open("rb").close()  # ITK does not pass on the system's reason
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    try:
        file = open_with_itk(path, reader)
        if math.prod(file.GetSize()) * file.GetNumberOfComponents() > MAX_VOXELS:
            raise UserError(f"{path} has over {MAX_VOXELS:,} voxels, the limit. Crop or thin it.")
        image = _stored_values(file)
    except UserError:
        raise
    except (RuntimeError, *dicom.PARSING_ERRORS) as error:
        reason = str(error).strip().rpartition("\n")[2].rpartition("): ")[2]
        raise UserError(f"{path} cannot be read ({reason}). Copy or export it again.") from error
    if image.GetDimension() > 3 or image.GetNumberOfComponentsPerPixel() > 1:
        raise UserError(f"{path} holds colour or several volumes. Save one CT volume per file.")
    if reader == nifti.READER and not nifti.has_all_voxels(path, image):
        raise UserError(f"{path} is cut off. Copy or download it again.")
    return sitk.JoinSeries([image]) if image.GetDimension() == 2 else image


def _stored_values(file: sitk.ImageFileReader) -> sitk.Image:
    """MONOCHROME1 only says how to show the values, but ITK inverts them before rescaling."""
    if not (file.HasMetaDataKey(_PHOTOMETRIC) and "MONOCHROME1" in file.GetMetaData(_PHOTOMETRIC)):
        return file.Execute()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "slice.dcm")
        content = pydicom.dcmread(file.GetFileName(), force=True)
        content.PhotometricInterpretation = "MONOCHROME2"
        content.save_as(copy)
        return sitk.ReadImage(str(copy), imageIO=dicom.READER)

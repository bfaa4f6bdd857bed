"""Reads NIfTI and DICOM scans in Hounsfield units, all in one orientation."""

import dataclasses
import gzip
import math
import os
import zlib
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from keras_advrobust.classification.data import dicom
from keras_advrobust.classification.data.inputs import is_nifti
from keras_advrobust.classification.data.multi_frame import by_own_frames
from keras_advrobust.errors import UserError
from keras_advrobust.reading.limits import MAX_VOXELS


@dataclasses.dataclass(frozen=True)
class Volume:
    """Axial slices from feet to head, each with the patient's front up and right on the left."""

    hounsfield: np.ndarray  # [slices, height, width], of any numeric type
    patient: str | None


def read_volume(path: Path, problems: list[str]) -> Volume:
    """Reads a NIfTI file, a DICOM file or a folder with a DICOM series."""
    if path.is_dir():
        series = dicom.main_series(path, problems)
        image, patient = _stack(series), series[0].patient
    elif is_nifti(path):
        image, patient = _read_file(path, "NiftiImageIO"), ""
    else:
        header = dicom.read_header(path)
        image, patient = _read_file(path, "GDCMImageIO"), header.patient if header else ""
        if header and image.GetDepth() > 1:
            image = by_own_frames(image, path, header.axes)
    # A lone coronal or sagittal slice would turn into axial slices one pixel high.
    if image.GetDepth() > 1 or abs(image.GetDirection()[-1]) > np.sqrt(0.5):
        image = sitk.DICOMOrient(image, "LPS")
    hounsfield = sitk.GetArrayFromImage(image)
    if hounsfield.min() >= 0:
        problems.append(
            f"{path} has no value below 0, though air is -1000 HU. It may be a mask, or not in "
            "Hounsfield units, and then the window does not suit it."
        )
    return Volume(hounsfield, patient or None)


def _stack(series: list[dicom.Header]) -> sitk.Image:
    # File by file, since each has its own slope and intercept, and so its own pixel type.
    slices = [sitk.GetArrayFromImage(_read_file(header.path, "GDCMImageIO")) for header in series]
    image = sitk.GetImageFromArray(np.concatenate(slices), isVector=False)
    image.SetDirection(series[0].axes.ravel().tolist())
    return image


def _read_file(path: Path, reader: str) -> sitk.Image:
    file = sitk.ImageFileReader()
    file.SetImageIO(reader)
    file.SetFileName(str(path))
    try:
        file.ReadImageInformation()
        if math.prod(file.GetSize()) * file.GetNumberOfComponents() > MAX_VOXELS:
            raise UserError(f"{path} has over {MAX_VOXELS:,} voxels, the limit. Crop or thin it.")
        image = file.Execute()
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[-1].rpartition("): ")[2]
        raise UserError(f"{path} cannot be read ({reason}). Copy or export it again.") from error
    if image.GetDimension() > 3 or image.GetNumberOfComponentsPerPixel() > 1:
        raise UserError(f"{path} holds colour or several volumes. Save one CT volume per file.")
    if is_nifti(path) and not _has_all_voxels(path, image):
        raise UserError(f"{path} is cut off. Copy or download it again.")
    return sitk.JoinSeries([image]) if image.GetDimension() == 2 else image


def _has_all_voxels(nifti: Path, image: sitk.Image) -> bool:
    """ITK fills what a NIfTI file lacks with zeros, and says nothing."""
    start, bits = (float(image.GetMetaData(key)) for key in ("vox_offset", "bitpix"))
    needed = start + image.GetNumberOfPixels() * bits / 8
    if nifti.suffix.lower() != ".gz":
        return nifti.stat().st_size >= needed
    with nifti.open("rb") as file:
        # A gzip file ends with its unpacked size, which nearly always saves unpacking it again.
        file.seek(-4, os.SEEK_END)
        if int.from_bytes(file.read(), "little") == needed:
            return True
    try:
        with gzip.open(nifti) as unpacked:
            return unpacked.seek(0, os.SEEK_END) >= needed
    except (EOFError, OSError, zlib.error):
        return False

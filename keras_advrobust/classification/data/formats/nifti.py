"""Recognizes NIfTI files, and makes the checks on them that ITK omits."""

import gzip
import os
import zlib
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from keras_advrobust.classification.data.formats import scan_kinds
from keras_advrobust.classification.data.formats.base import open_with_itk

READER = "NiftiImageIO"
_GZIP_MAGIC = b"\x1f\x8b"

# Rounding or a tilted gantry skews the axes, which ITK then refuses. The nearest orthogonal ones
# suffice, since slices are only reoriented. SimpleITK has no other switch for this or its warnings.
os.environ.setdefault("ITK_NIFTI_SFORM_PERMISSIVE", "1")
sitk.ProcessObject.SetGlobalWarningDisplay(False)


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def kind_of(path: Path) -> scan_kinds.ScanKind:
    """Converters turn a study's scouts and screenshots into NIfTI too. A damaged file is AXIAL."""
    try:
        reader = open_with_itk(path, READER)
    except RuntimeError:
        return scan_kinds.AXIAL
    if reader.GetPixelID() == sitk.sitkVectorUInt8:
        return scan_kinds.COLOUR
    size, direction = reader.GetSize(), reader.GetDirection()
    if len(size) == 3 and scan_kinds.is_thin_reformat(size, np.reshape(direction, (3, 3))):
        return scan_kinds.REFORMAT
    return scan_kinds.AXIAL


def has_all_voxels(path: Path, image: sitk.Image) -> bool:
    """Whether the file is complete. ITK silently fills missing voxels with zeros."""
    start, bits = (float(image.GetMetaData(key)) for key in ("vox_offset", "bitpix"))
    needed = start + image.GetNumberOfPixels() * bits / 8
    with path.open("rb") as file:
        if file.read(2) != _GZIP_MAGIC:  # a browser may unpack a file and keep its name
            return file.seek(0, os.SEEK_END) >= needed
        # A gzip file ends with its unpacked size, which nearly always saves unpacking it again.
        file.seek(-4, os.SEEK_END)
        if int.from_bytes(file.read(), "little") == needed:
            return True
    try:
        with gzip.open(path) as unpacked:
            return unpacked.seek(0, os.SEEK_END) >= needed
    except (EOFError, OSError, zlib.error):
        return False

"""Finds the images, volume files and DICOM series under a path."""

from pathlib import Path

from keras_advrobust.classification.data import dicom
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.reading.folders import visible_files
from keras_advrobust.reading.images import IMAGE_SUFFIXES

TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
INPUT_KINDS = "PNG, JPEG or TIFF images, NIfTI volumes or DICOM files"


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def is_volume(path: Path) -> bool:
    return not _is_image(path) and (path.is_dir() or is_nifti(path) or dicom.is_dicom(path))


def find_inputs(path: Path, problems: list[str] | None = None) -> list[Path]:
    """The inputs at or under `path`, sorted. Other files are counted in `problems`."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if path.is_file():
        return [path]
    inputs, others = [], []
    for folder, names in visible_files(path):
        dicom_files = []
        for file in (folder / name for name in names):
            if _is_image(file) or is_nifti(file):
                inputs.append(file)
            elif dicom.is_dicom(file):
                dicom_files.append(file)
            elif file.suffix.lower() != ".csv":
                others.append(file)
        inputs += [folder] if dicom.form_one_scan(dicom_files) else dicom_files
    if not inputs:
        raise UserError(f"{path} holds no {INPUT_KINDS}. Check the path.")
    if others and problems is not None:
        problems.append(
            f"{len(others)} files are not {INPUT_KINDS} and are left out: {first_few(others)}."
        )
    return sorted(inputs)


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES | TIFF_SUFFIXES

"""What the CT readers share: the entry that lists an input, and ITK's reader for its header."""

import dataclasses
from pathlib import Path

import SimpleITK as sitk


@dataclasses.dataclass(frozen=True)
class IndexEntry:
    """A labelled image, volume file or DICOM series folder."""

    path: Path
    label: str
    study: str
    patient: str | None = None
    split: str | None = None


def open_with_itk(path: Path, image_io: str) -> sitk.ImageFileReader:
    """Reads only the header. Raises RuntimeError if ITK's `image_io` cannot read the file."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader

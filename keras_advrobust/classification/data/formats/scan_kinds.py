"""Distinguishes axial CT slices from a study's scouts, screenshots, reports and reformats."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import uid

from keras_advrobust.errors import UserError

TAGS = {
    "ImageType": "0008|0008",
    "SOPClassUID": "0008|0016",
    "Modality": "0008|0060",
    "SeriesDescription": "0008|103e",
    "ImageOrientationPatient": "0020|0037",
    "BitsAllocated": "0028|0100",
}
"""The DICOM keywords that `dicom_kind` reads, with ITK's names for them."""


class ScanKind(NamedTuple):
    name: str
    is_fallback: bool = False  # it is used if its study has no axial CT series


AXIAL = ScanKind("an axial CT slice")
COLOUR = ScanKind("a colour picture")
REFORMAT = ScanKind("a coronal or sagittal view")
REPORT = ScanKind("a report or index")
_SCOUT = ScanKind("a scout")
_SCREENSHOT = ScanKind("a screenshot or secondary capture")
_PROJECTION = ScanKind("a MIP or other projection")

# What the standard and the vendors write in ImageType, or in the description.
_WORDS = {
    _SCOUT: "LOCALI[SZ]ER|SCOUT|TOPOGRAM|SURVIEW|SCANOGRAM",
    _SCREENSHOT: "SCREEN ?(SAVE|SHOT|CAPTURE)|DOSE ?(REPORT|INFO)|CT SOM5 PROT",
    _PROJECTION: "MIP|MINIP|M(AX|IN) IP|MAXIMUM|MINIMUM|PJN|PROJECTION|VRT|SSD",
}
_STANDARD_CLASSES = "1.2.840.10008."
_CT_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
)
_CT_MODALITIES = ("CT", "OT", "SC")  # converters write the others
_MAX_COLUMNS_PER_SLICE = 3


def dicom_kind(
    tags: Mapping[str, str], normal: np.ndarray | None = None, is_colour: bool = False
) -> ScanKind:
    """Classifies a file by its `TAGS`, any of which may be empty, and its slice normal."""
    sop_class, image_type = tags["SOPClassUID"], _words(tags["ImageType"])
    has_image = bool(tags["BitsAllocated"])
    is_capture = f"{sop_class}.".startswith(f"{uid.SecondaryCaptureImageStorage}.")
    is_vendor_class = has_image and not sop_class.startswith(_STANDARD_CLASSES)
    may_be_ct = is_capture or is_vendor_class or _is_prefix_of_any(sop_class, _CT_CLASSES)
    if not (may_be_ct and _is_prefix_of_any(tags["Modality"], _CT_MODALITIES)):
        return ScanKind("an image of another modality") if has_image else REPORT
    if kind := _find_kind_word(image_type):
        return kind
    if is_capture:
        # Converters save real slices in this class too.
        is_slice = tags["ImageOrientationPatient"] or not image_type or "AXIAL" in image_type
        if not is_slice or tags["BitsAllocated"] in ("1", "8"):
            return _SCREENSHOT
    if is_colour:
        return COLOUR
    if normal is not None and not is_axial(normal):
        return REFORMAT._replace(is_fallback="DERIVED" not in image_type)
    # A description is free text, as in "chest after scout", so it is only a hint.
    if kind := _SCREENSHOT if is_capture else _find_kind_word(_words(tags["SeriesDescription"])):
        return kind._replace(is_fallback=True)
    return AXIAL


def is_axial(normal: np.ndarray) -> bool:
    """Whether a slice normal is within 45° of the body's axis, which allows a tilted gantry."""
    return bool(abs(normal[2]) >= np.hypot(normal[0], normal[1]))


def is_thin_reformat(size: Sequence[int], axes: np.ndarray) -> bool:
    """Whether it is a coronal or sagittal stack too shallow to cut axial slices from.

    `size` is columns, rows and slices, and the columns of `axes` are their directions.
    """
    if np.argmax(abs(axes[2])) == 2:
        return False
    width = size[int(np.argmin(abs(axes[2, :2])))]
    return size[2] * _MAX_COLUMNS_PER_SLICE < width


def not_axial_error(path: Path, kind: ScanKind) -> UserError:
    return UserError(f"{path} is {kind.name}, not axial CT. Give the study's axial series.")


def _find_kind_word(words: str) -> ScanKind | None:
    for kind, any_of in _WORDS.items():
        if re.search(rf"\b({any_of})\b", words):
            return kind
    return None


def _is_prefix_of_any(value: str, known: Sequence[str]) -> bool:
    """A value may be empty, or cut off with its file."""
    return any(each.startswith(value) for each in known)


def _words(text: str) -> str:
    return " ".join(re.findall("[A-Z0-9]+", text.upper()))

"""Tells axial CT slices from what else a study holds: scouts, screenshots, reports, reformats."""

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
"""Those that `dicom_kind` reads, by keyword, with ITK's names for them."""


class Kind(NamedTuple):
    name: str
    may_stand_in: bool = False  # for the axial CT series of a study that has none


AXIAL = Kind("an axial CT slice")
COLOUR = Kind("a colour picture")
REFORMAT = Kind("a coronal or sagittal view")
REPORT = Kind("a report or index")
_SCOUT = Kind("a scout")
_SCREENSHOT = Kind("a screenshot or secondary capture")
_PROJECTION = Kind("a MIP or other projection")

# What the standard and the makers write in ImageType, or in the description.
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
_MOST_COLUMNS_PER_SLICE = 3


def dicom_kind(
    tags: Mapping[str, str], normal: np.ndarray | None = None, is_colour: bool = False
) -> Kind:
    """From `TAGS`, of which anonymisers may have emptied any, and the slice normal, if known."""
    sop_class, image_type = tags["SOPClassUID"], _words(tags["ImageType"])
    has_image = bool(tags["BitsAllocated"])
    is_capture = f"{sop_class}.".startswith(f"{uid.SecondaryCaptureImageStorage}.")
    is_makers_own = has_image and not sop_class.startswith(_STANDARD_CLASSES)
    may_be_ct = is_capture or is_makers_own or _starts_any(sop_class, _CT_CLASSES)
    if not (may_be_ct and _starts_any(tags["Modality"], _CT_MODALITIES)):
        return Kind("an image of another modality") if has_image else REPORT
    if kind := _named_in(image_type):
        return kind
    if is_capture:
        # Converters save real slices in this class too.
        is_slice = tags["ImageOrientationPatient"] or not image_type or "AXIAL" in image_type
        if not is_slice or tags["BitsAllocated"] in ("1", "8"):
            return _SCREENSHOT
    if is_colour:
        return COLOUR
    if normal is not None and not is_axial(normal):
        return REFORMAT._replace(may_stand_in="DERIVED" not in image_type)
    # A description is free text, as in "chest after scout", so it is only a hint.
    if kind := _SCREENSHOT if is_capture else _named_in(_words(tags["SeriesDescription"])):
        return kind._replace(may_stand_in=True)
    return AXIAL


def is_axial(normal: np.ndarray) -> bool:
    """True also of a tilted gantry's slices."""
    return bool(abs(normal[2]) >= np.hypot(normal[0], normal[1]))


def gives_strips(size: Sequence[int], axes: np.ndarray) -> bool:
    """Whether it is a coronal or sagittal stack too shallow to cut axial slices from.

    `size` is columns, rows and slices, and the columns of `axes` are their directions.
    """
    if np.argmax(abs(axes[2])) == 2:
        return False
    width = size[int(np.argmin(abs(axes[2, :2])))]
    return size[2] * _MOST_COLUMNS_PER_SLICE < width


def not_axial(path: Path, kind: Kind) -> UserError:
    return UserError(f"{path} is {kind.name}, not axial CT. Give the study's axial series.")


def _named_in(words: str) -> Kind | None:
    for kind, any_of in _WORDS.items():
        if re.search(rf"\b({any_of})\b", words):
            return kind
    return None


def _starts_any(value: str, known: Sequence[str]) -> bool:
    """A value may be empty, or cut off with its file."""
    return any(each.startswith(value) for each in known)


def _words(text: str) -> str:
    return " ".join(re.findall("[A-Z0-9]+", text.upper()))

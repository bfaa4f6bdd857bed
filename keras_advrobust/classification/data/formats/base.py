"""What a data set says about its inputs, before any of them is opened."""

import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class IndexEntry:
    """A labelled image, volume file or DICOM series folder."""

    path: Path
    label: str
    study: str
    patient: str | None = None
    split: str | None = None

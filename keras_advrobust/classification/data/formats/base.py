"""What all CT label readers return: one entry for each input, before it is opened."""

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

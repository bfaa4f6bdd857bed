"""Lists a data set's entries, whichever layout it has."""

import dataclasses
import os
from collections.abc import Mapping

from keras_advrobust.classification.data.formats.base import IndexEntry
from keras_advrobust.classification.data.formats.class_folders import read_class_folders
from keras_advrobust.classification.data.formats.csv_index import INDEX_SUFFIXES, read_csv_index
from keras_advrobust.classification.data.inputs import axial_inputs
from keras_advrobust.errors import UserError
from keras_advrobust.utils.files import AnyPath, BucketPath

_AUTHORS_INDEX = "MetaInfo.csv"


def read_index(
    data: AnyPath,
    images: AnyPath | None,
    rename_classes: Mapping[str, str] | None,
    problems: list[str],
) -> list[IndexEntry]:
    """Sorted by path, so that the order of an index's rows does not change the splits."""
    if isinstance(data, BucketPath) or isinstance(images, BucketPath):
        raise UserError(f"CT data cannot be read from a bucket. Copy {data} to each computer.")
    if os.path.isfile(data / _AUTHORS_INDEX):  # noqa: PTH113 (Path's raises in a closed folder)
        data = data / _AUTHORS_INDEX
    if not data.is_file():
        entries = read_class_folders(data, problems)
    elif data.suffix.lower() in INDEX_SUFFIXES:
        entries = read_csv_index(data, images, problems)
        axial = set(axial_inputs([entry.path for entry in entries], data, problems))
        entries = [entry for entry in entries if entry.path in axial]
    else:
        raise UserError(f"{data} is not a data set. Give a folder of class folders or a CSV index.")
    names = {str(old).casefold(): new for old, new in (rename_classes or {}).items()}
    return [
        dataclasses.replace(entry, label=names.get(entry.label.casefold(), entry.label))
        for entry in sorted(entries, key=lambda entry: entry.path)
    ]

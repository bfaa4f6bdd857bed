"""Works out the layout of a CT data path, and lists its labelled inputs."""

import dataclasses
import os
from collections.abc import Mapping

from keras_advrobust.classification.data.formats.base import IndexEntry
from keras_advrobust.classification.data.formats.class_folders import read_class_folders
from keras_advrobust.classification.data.formats.csv_index import INDEX_SUFFIXES, read_csv_index
from keras_advrobust.classification.data.inputs import filter_axial
from keras_advrobust.errors import UserError
from keras_advrobust.io.problems import WithProblems
from keras_advrobust.utils.files import AnyPath, BucketPath

INDEX_READERS = dict.fromkeys(INDEX_SUFFIXES, read_csv_index)
"""By suffix, the function that reads an index, given its path and the user's image folder."""

_AUTHORS_INDEX = "MetaInfo.csv"  # the CAP authors' name for a folder's index


def read_index(
    data: AnyPath, images: AnyPath | None = None, rename_classes: Mapping[str, str] | None = None
) -> WithProblems[list[IndexEntry]]:
    """The entries are sorted by path, so that the order of rows does not change the splits."""
    if isinstance(data, BucketPath) or isinstance(images, BucketPath):
        raise UserError(f"CT data cannot be read from a bucket. Copy {data} to each computer.")
    if os.path.isfile(data / _AUTHORS_INDEX):  # noqa: PTH113 (Path.is_file can raise)
        data = data / _AUTHORS_INDEX
    if not data.is_file():
        entries, problems = read_class_folders(data)
    elif read := INDEX_READERS.get(data.suffix.lower()):
        entries, problems = read(data, images)
        axial, left_out = filter_axial([entry.path for entry in entries], data)
        kept = set(axial)
        entries, problems = [entry for entry in entries if entry.path in kept], problems + left_out
    else:
        raise UserError(f"{data} is not a data set. Give a folder of class folders or a CSV index.")
    names = {str(old).casefold(): new for old, new in (rename_classes or {}).items()}
    return [
        dataclasses.replace(entry, label=names.get(entry.label.casefold(), entry.label))
        for entry in sorted(entries, key=lambda entry: entry.path)
    ], problems

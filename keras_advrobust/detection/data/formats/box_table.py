"""Reads CSV with a row for each box, as the TensorFlow Object Detection API and Open Images do."""

import collections
import contextlib
import csv
import dataclasses
import functools
from pathlib import Path

from keras_advrobust.detection.data.formats.base import (
    LARGEST_FRACTION,
    Label,
    RawImage,
    SplitLabels,
    Splits,
    assign_class_ids,
)
from keras_advrobust.detection.data.image_search import resolve_image_paths
from keras_advrobust.detection.data.label_checks import dataset_from_files
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.errors import UserError
from keras_advrobust.io.csv_table import CsvTable, first_rows, missing_header_error
from keras_advrobust.io.folders import files_in
from keras_advrobust.io.images import is_image_name
from keras_advrobust.io.names import clean_name
from keras_advrobust.io.split_names import guess_split
from keras_advrobust.io.text import normalize_number, open_text, parse_number

NAME = "CSV"
_CORNERS = ("ymin", "xmin", "ymax", "xmax")
_CORNER_AND_SIZE = ("top", "left", "box_height", "box_width")  # as makesense.ai writes a box
_RETINANET_COLUMNS = ("image", "xmin", "ymin", "xmax", "ymax", "class")
_HEADINGS = {
    "image": ("filename", "imagepath", "filepath", "path", "file", "imagename", "image", "imageid"),
    "class": ("classname", "labelname", "class", "label", "category", "name", "classid"),
    "ymin": ("ymin", "y1"),
    "xmin": ("xmin", "x1"),
    "ymax": ("ymax", "y2"),
    "xmax": ("xmax", "x2"),
    "top": ("bboxy",),
    "left": ("bboxx",),
    "box_height": ("bboxheight",),
    "box_width": ("bboxwidth",),
    "height": ("imageheight", "height"),
    "width": ("imagewidth", "width"),
    "crowd": ("isgroupof", "iscrowd"),
    "split": ("split", "subset", "set"),
}
_IS_CROWD = {"": False, "0": False, "-1": False, "false": False, "1": True, "true": True}


def matches(path: Path) -> bool:
    return _find_table(path) is not None


def is_headerless(path: Path) -> bool:
    """Whether its rows have an image and four numbers, with no header above them."""
    return _headerless_rows(path) is not None


def find_splits(path: Path, image_folder: Path | None) -> Splits:
    """The splits that a column gives, or else the one in the file's name."""
    table = _find_table(path, "image") or _in_retinanet_order(path)
    if table is None:
        raise missing_header_error(path, "filename,class,xmin,ymin,xmax,ymax")
    if "class" not in table.columns:
        others = set(range(len(table.header))) - set(table.columns.values())
        named = [column for column in others if table.header[column]]
        if len(named) != 1:
            raise UserError(f"{path} has no column of classes. Name one 'class'.")
        table = dataclasses.replace(table, columns=table.columns | {"class": named[0]})
    if "split" in table.columns:
        splits = {table.split(line, row["split"]) for line, row in table.rows()}
    else:
        splits = {guess_split(path.name)}
    form = f"{NAME} without a header (file, x1, y1, x2, y2, class)" if table.first_row else NAME
    is_empty = not any(table.rows())
    return {
        split: SplitLabels(
            form,
            _origin(table, split),
            functools.partial(_read, table, split, image_folder),
            lambda: [path],
            is_empty,
        )
        for split in sorted(splits or [guess_split(path.name)])
    }


def _find_table(path: Path, *others: str) -> CsvTable | None:
    tables = (
        CsvTable.find(path, _HEADINGS, (*others, *box)) for box in (_CORNERS, _CORNER_AND_SIZE)
    )
    return next(filter(None, tables), None)


def _headerless_rows(path: Path) -> tuple[str, list[list[str]]] | None:
    """The delimiter and the first rows. None if there is a header, as a CT index has."""
    tables = collections.defaultdict(list)
    for delimiter, cells in first_rows(path):
        if len(cells) > 4 and (sum(map(bool, cells)) > 2 or is_image_name(cells[0])):
            tables[delimiter].append(cells)
    for delimiter, rows in tables.items():
        has_numbers = any(sum(map(_is_number, cells)) >= 4 for cells in rows)
        if has_numbers and any(map(is_image_name, rows[0])):
            return delimiter, rows
    return None


def _in_retinanet_order(path: Path) -> CsvTable | None:
    """A table without a header, in keras-retinanet's order. None if the class might be first."""
    if (found := _headerless_rows(path)) is None:
        return None
    delimiter, rows = found
    boxes = [row for row in rows if all(map(_is_number, row[1:5]))]
    class_last, class_first = (sum(_are_corners(row[n : n + 4]) for row in boxes) for n in (1, 2))
    is_unambiguous = class_last > class_first and class_last >= 0.9 * len(boxes)
    if (
        not is_unambiguous
        or not is_image_name(rows[0][0])
        or any(rows[0][len(_RETINANET_COLUMNS) :])
    ):
        return None
    columns = {name: index for index, name in enumerate(_RETINANET_COLUMNS)}
    return CsvTable(path, delimiter, list(columns), columns, rows[0])


def _are_corners(cells: list[str]) -> bool:
    with contextlib.suppress(ValueError):
        left, top, right, bottom = map(parse_number, cells)
        return left < right and top < bottom
    return False


def _is_number(cell: str) -> bool:
    with contextlib.suppress(ValueError):
        parse_number(cell)
        return True
    return False


def _origin(table: CsvTable, split: str) -> str:
    return f"the {split} rows of {table.path}" if "split" in table.columns else str(table.path)


def _read(table: CsvTable, split: str, image_folder: Path | None) -> DetectionSet:
    path = table.path
    by_name: dict[str, RawImage] = {}
    descriptions = _class_descriptions(path)
    class_name = functools.cache(lambda x: descriptions.get(x) or clean_name(normalize_number(x)))
    for line, row in table.rows():
        if "split" in row and table.split(line, row["split"]) != split:
            continue
        try:
            name = row["image"].replace("\\", "/")
            if not name:
                raise ValueError("the image's name is missing")
            if name not in by_name:
                height, width = (parse_number(row.get(side) or "0") for side in ("height", "width"))
                by_name[name] = RawImage(name, (height, width), [])
            # A row with neither class nor corners stands for an image with no objects.
            if row["class"] or any(map(row.get, _CORNERS + _CORNER_AND_SIZE)):
                by_name[name].labels.append(_parse_label(row, class_name(row["class"])))
        except ValueError as error:
            raise table.error(line, error) from error
    images = list(by_name.values())
    if all(max(label.box) <= LARGEST_FRACTION for image in images for label in image.labels):
        for image in images:
            image.in_fractions = True
    problems = resolve_image_paths(images, path, image_folder, split)
    return dataset_from_files(_origin(table, split), assign_class_ids(images), images, problems)


def _parse_label(row: dict[str, str], class_name: str) -> Label:
    if not class_name:
        raise ValueError("the class is missing")
    crowd = row.get("crowd", "")
    is_crowd = _IS_CROWD.get(crowd.lower())
    if all(corner in row for corner in _CORNERS):
        top, left, bottom, right = [parse_number(row[corner]) for corner in _CORNERS]
    else:
        top, left, height, width = [parse_number(row[name]) for name in _CORNER_AND_SIZE]
        bottom, right = top + height, left + width
    box = top, left, bottom, right
    return Label(box, class_name, parse_number(crowd) > 0 if is_crowd is None else is_crowd)


def _class_descriptions(labels: Path) -> dict[str, str]:
    """Open Images writes codes such as /m/01g317, and their names in a file of its own."""
    names: dict[str, str] = {}
    for path in files_in(labels.parent, ".csv"):
        if "class-descriptions" in path.name:
            with open_text(path) as file:
                names |= {row[0]: clean_name(row[1]) for row in csv.reader(file) if len(row) == 2}
    counts = collections.Counter(names.values())
    return {code: name if counts[name] == 1 else f"{name} {code}" for code, name in names.items()}

"""Reads CSV with a row for each box, as the TensorFlow Object Detection API and Open Images do."""

import collections
import csv
import dataclasses
import functools
from pathlib import Path

from keras_advrobust.detection.data.dataset import DetectionSet, Readers
from keras_advrobust.detection.data.folders import files_in
from keras_advrobust.detection.data.image_search import place_images
from keras_advrobust.detection.data.labels import set_from_files
from keras_advrobust.detection.data.raw_labels import (
    LARGEST_FRACTION,
    Label,
    RawImage,
    number_classes,
    tidy_name,
)
from keras_advrobust.errors import UserError
from keras_advrobust.reading.csv_table import CsvTable, no_header
from keras_advrobust.reading.split_names import split_of
from keras_advrobust.reading.text_files import open_text, plain_number, to_number

_CORNERS = ("ymin", "xmin", "ymax", "xmax")
_HEADINGS = {
    "image": ("filename", "imagepath", "filepath", "path", "file", "imagename", "image", "imageid"),
    "class": ("classname", "labelname", "class", "label", "category", "name", "classid"),
    "ymin": ("ymin", "y1"),
    "xmin": ("xmin", "x1"),
    "ymax": ("ymax", "y2"),
    "xmax": ("xmax", "x2"),
    "height": ("imageheight", "height"),
    "width": ("imagewidth", "width"),
    "crowd": ("isgroupof", "iscrowd"),
    "split": ("split", "subset", "set"),
}
_IS_CROWD = {"": False, "0": False, "-1": False, "false": False, "1": True, "true": True}


def is_box_table(path: Path) -> bool:
    return CsvTable.find(path, _HEADINGS, _CORNERS) is not None


def table_splits(path: Path, image_folder: Path | None) -> Readers:
    """The splits that a column gives, or else the one in the file's name."""
    table = CsvTable.find(path, _HEADINGS, ("image", *_CORNERS))
    if table is None:
        raise no_header(path, "filename,class,xmin,ymin,xmax,ymax")
    if "class" not in table.columns:
        others = set(range(len(table.header))) - set(table.columns.values())
        named = [column for column in others if table.header[column]]
        if len(named) != 1:
            raise UserError(f"{path} has no column of classes. Name one 'class'.")
        table = dataclasses.replace(table, columns=table.columns | {"class": named[0]})
    if "split" in table.columns:
        splits = {table.split(line, row["split"]) for line, row in table.rows()}
    else:
        splits = {split_of(path.name)}
    return {split: functools.partial(_read, table, split, image_folder) for split in sorted(splits)}


def _read(table: CsvTable, split: str, image_folder: Path | None) -> DetectionSet:
    path = table.path
    by_name: dict[str, RawImage] = {}
    descriptions = _class_descriptions(path)
    class_name = functools.cache(
        lambda cell: descriptions.get(cell) or tidy_name(plain_number(cell))
    )
    for line, row in table.rows():
        if "split" in row and table.split(line, row["split"]) != split:
            continue
        try:
            name = row["image"].replace("\\", "/")
            if not name:
                raise ValueError("the image's name is missing")
            if name not in by_name:
                height, width = (to_number(row.get(side) or "0") for side in ("height", "width"))
                by_name[name] = RawImage(name, (height, width), [])
            # A row with neither class nor corners stands for an image with no objects.
            if row["class"] or any(row[corner] for corner in _CORNERS):
                by_name[name].labels.append(_label(row, class_name(row["class"])))
        except ValueError as error:
            raise table.error(line, error) from error
    images = list(by_name.values())
    if all(max(label.box) <= LARGEST_FRACTION for image in images for label in image.labels):
        for image in images:
            image.in_fractions = True
    problems = place_images(images, path, image_folder, split)
    origin = f"the {split} rows of {path}" if "split" in table.columns else str(path)
    return set_from_files(origin, number_classes(images), images, problems)


def _label(row: dict[str, str], class_name: str) -> Label:
    if not class_name:
        raise ValueError("the class is missing")
    crowd = row.get("crowd", "")
    is_crowd = _IS_CROWD.get(crowd.lower())
    top, left, bottom, right = [to_number(row[corner]) for corner in _CORNERS]
    box = top, left, bottom, right
    return Label(box, class_name, to_number(crowd) > 0 if is_crowd is None else is_crowd)


def _class_descriptions(labels: Path) -> dict[str, str]:
    """Open Images writes codes such as /m/01g317, and their names in a file of its own."""
    names: dict[str, str] = {}
    for path in files_in(labels.parent, ".csv"):
        if "class-descriptions" in path.name:
            with open_text(path) as file:
                names |= {row[0]: tidy_name(row[1]) for row in csv.reader(file) if len(row) == 2}
    counts = collections.Counter(names.values())
    return {code: name if counts[name] == 1 else f"{name} {code}" for code, name in names.items()}

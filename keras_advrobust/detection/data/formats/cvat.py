"""Reads "CVAT for images" XML: one file for a task or a project."""

import collections
import functools
from pathlib import Path
from xml.etree.ElementTree import Element

from keras_advrobust.detection.data.formats.base import (
    Box,
    Label,
    RawImage,
    SplitLabels,
    Splits,
    assign_class_ids,
    bounding_box,
    parse_xml,
    root_tag,
    rotated_hull,
    xml_number,
)
from keras_advrobust.detection.data.image_search import resolve_image_paths
from keras_advrobust.detection.data.label_checks import dataset_from_files
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.errors import UserError
from keras_advrobust.io.limits import MAX_SET_FILE_BYTES
from keras_advrobust.io.names import clean_name
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.split_names import UNSPLIT, guess_split

NAME = "CVAT XML"
_BOX_SHAPES = ("box", "polygon")


def matches(path: Path) -> bool:
    return root_tag(path) == "annotations"


def find_splits(path: Path, image_folder: Path | None) -> Splits:
    """A project's subsets are its splits. Those with other names join the training split."""
    root = parse_xml(path, MAX_SET_FILE_BYTES)
    if root.tag != "annotations":
        raise UserError(
            f"{path} is not a CVAT export: its root is <{root.tag}>. For Pascal VOC, give the "
            "folder that holds the XML files."
        )
    if root.find("track") is not None:
        raise UserError(f"{path} holds video tracks. Export the task as 'CVAT for images'.")
    declared = [
        clean_name(label.findtext("name") or "")
        for label in root.iterfind("meta//labels/label")
        if (label.findtext("type") or "any").strip().lower() in ("any", "rectangle", "polygon")
    ]
    elements = root.findall("image")
    splits = [guess_split(element.get("subset", "")) for element in elements]
    default = "train" if set(splits) - {UNSPLIT} else guess_split(path.name)
    groups = collections.defaultdict(list)
    for element, split in zip(elements, splits, strict=True):
        groups[default if split == UNSPLIT else split].append(element)
    return {
        split: SplitLabels(
            NAME,
            _origin(path, split),
            functools.partial(_read, path, group, declared, image_folder, split),
            lambda: [path],
        )
        for split, group in groups.items()
    }


def _origin(path: Path, split: str) -> str:
    return str(path) if split == guess_split(path.name) else f"the {split} subset of {path}"


def _read(
    path: Path, elements: list[Element], declared: list[str], image_folder: Path | None, split: str
) -> DetectionSet:
    images, others = [], collections.defaultdict(list)
    subsets = collections.defaultdict(list)
    for element in elements:
        name = element.get("name", "").strip()
        labels = []
        for shape in element:
            if shape.tag not in _BOX_SHAPES:
                others[shape.tag].append(name)
            elif label := clean_name(shape.get("label", "")):
                labels.append(Label(_parse_box(shape, name, path), label))
            else:
                raise UserError(f"A {shape.tag} of {name} in {path} has no label.")
        height, width = (
            xml_number(element.get(side, "0"), f"{side} of {name}", path)
            for side in ("height", "width")
        )
        images.append(RawImage(name, (height, width), labels))
        subsets[element.get("subset", "")].append(images[-1])
    problems = [
        Problem(f"{path}: left out {len(names)} <{tag}> shapes", list(dict.fromkeys(names)))
        for tag, names in others.items()
    ]
    for subset, part in subsets.items():
        problems += resolve_image_paths(part, path, image_folder, split, subset)
    classes = assign_class_ids(images, filter(None, declared))
    return dataset_from_files(_origin(path, split), classes, images, problems)


def _parse_box(shape: Element, image: str, path: Path) -> Box:
    """A polygon or a rotated box gives the axis-aligned box around it."""
    if shape.tag == "polygon":
        points = [point.partition(",") for point in shape.get("points", "").split(";")]
        xs, ys = ([xml_number(p[i], f"points of {image}", path) for p in points] for i in (0, 2))
        return bounding_box(xs, ys)
    top, left, bottom, right = (
        xml_number(shape.get(key), f"{key} of {image}", path)
        for key in ("ytl", "xtl", "ybr", "xbr")
    )
    degrees = xml_number(shape.get("rotation", "0"), f"rotation of {image}", path)
    return rotated_hull((top, left, bottom, right), degrees)

"""Reads COCO JSON."""

import contextlib
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from keras_advrobust.detection.data.formats.base import (
    Label,
    RawImage,
    SplitLabels,
    Splits,
    bounding_box,
    merge_class_ids,
    rotated_hull,
)
from keras_advrobust.detection.data.image_search import base_name, resolve_image_paths
from keras_advrobust.detection.data.label_checks import dataset_from_files
from keras_advrobust.detection.data.label_files import peek_text
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.folders import find_subfolder
from keras_advrobust.io.names import alphanumeric_key, clean_name
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.split_names import guess_split
from keras_advrobust.io.text import open_text, parse_number

NAME = "COCO JSON"
_ClassId = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_SMALL_BYTES = 1 << 20


# Keys that are not listed are skipped unparsed. Segmentations are nine tenths of COCO's own files.
class _Image(msgspec.Struct, gc=False):
    id: int | float | str
    file_name: str
    height: float | None = None
    width: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: _ClassId
    bbox: tuple[float, float, float, float]  # x, y, width, height
    iscrowd: int | bool | None = None
    area: float | None = None


class _Category(msgspec.Struct):
    id: _ClassId
    name: str | int
    supercategory: Any = None


Entry = TypeVar("Entry", _Image, _Annotation, _Category)
_ANNOTATION_FIELDS = *_Annotation.__struct_fields__, "segmentation", "attributes"
_ANNOTATION_KEYS = {alphanumeric_key(key): key for key in _ANNOTATION_FIELDS}


def matches(path: Path) -> bool:
    """Whether it may be COCO JSON, and not one of the files of notes that exports include."""
    if path.stat().st_size > _SMALL_BYTES:
        return bool(re.search(r'"(images|categories|file_?name|image_?id)"', peek_text(path)))
    text = path.read_bytes().replace(b"\0", b"").lower()
    return not text or b'"images"' in text  # an empty one is a failed export


def find_splits(path: Path, image_folder: Path | None) -> Splits:
    return {guess_split(path.name): split_labels([path], image_folder)}


def is_cvat_subset(path: Path, others: Sequence[Path], image_folder: Path | None) -> bool:
    """Whether it has images of its own, unlike a file from which the `others` were split."""
    if not path.name.startswith("instances_"):
        return False
    home = image_folder or find_subfolder(path.resolve().parent.parent, "images")
    if home and find_subfolder(home, _cvat_subset(path)):
        return True
    return _cvat_subset(path) == "default" and all(
        _file_names(path).isdisjoint(_file_names(other)) for other in others if other != path
    )


def split_labels(paths: Sequence[Path], image_folder: Path | None) -> SplitLabels:
    """One split, from one or more files."""
    read = functools.partial(_read, paths, image_folder)
    is_empty = all(re.search(r'"images"\s*:\s*\[\s*\]', peek_text(path)) for path in paths)
    return SplitLabels(NAME, first_few(paths), read, lambda: paths, is_empty)


def read_coco(path: Path, image_folder: Path | None = None) -> DetectionSet:
    """Without `image_folder`, the images are looked for in the usual places near `path`."""
    return _read([path], image_folder)


def _read(paths: Sequence[Path], image_folder: Path | None) -> DetectionSet:
    classes: dict[int, str] = {}
    images: list[RawImage] = []
    problems: list[Problem] = []
    for path in paths:
        own, part, label_problems = _read_labels(path)
        merge_class_ids(classes, own, (label for image in part for label in image.labels))
        problems += label_problems + resolve_image_paths(
            part, path, image_folder, guess_split(path.name), _cvat_subset(path)
        )
        images += part
    return dataset_from_files(first_few(paths), dict(sorted(classes.items())), images, problems)


def _cvat_subset(path: Path) -> str:
    return path.stem.removeprefix("instances_")


def _file_names(path: Path) -> set[str]:
    entries = _parse_section(_read_sections(path), "images", _Image, path)
    return {base_name(entry.file_name) for entry in entries}


def _read_labels(path: Path) -> tuple[dict[int, str], list[RawImage], list[Problem]]:
    sections = _read_sections(path)
    images: dict[int | str, RawImage] = {}
    for entry in _parse_section(sections, "images", _Image, path):
        if _normalize_id(entry.id) in images:
            raise UserError(f"Two images in {path} have the id {entry.id}. Ids must be unique.")
        size = entry.height or 0, entry.width or 0
        images[_normalize_id(entry.id)] = RawImage(entry.file_name.strip(), size, [])
    categories = _parse_section(sections, "categories", _Category, path)
    annotations, faulty = _parse_annotations(sections, path)
    del sections  # they keep the whole file in memory
    used, orphans = set(), []
    for annotation in annotations:
        image = images.get(_normalize_id(annotation.image_id))
        if image is None:
            orphans.append(f"image {annotation.image_id}")
            continue
        x, y, width, height = annotation.bbox
        box, crowd = (y, x, y + height, x + width), bool(annotation.iscrowd)
        image.labels.append(Label(box, annotation.category_id, crowd, annotation.area or 0.0))
        used.add(annotation.category_id)
    owners = [images[key].name if key in images else f"image {key}" for key in faulty]
    total, problems = len(annotations) + len(faulty), []
    for names, reason in (owners, "lack a box or a category"), (orphans, "are on unlisted images"):
        distinct = list(dict.fromkeys(names))
        if 2 * len(names) > total:
            raise UserError(
                f"{len(names)} of the {total} annotations of {path} {reason}: "
                f"{first_few(distinct)}. Each needs an image_id, a category_id and a bbox of "
                "four numbers."
            )
        if names:
            text = f"{path}: left out {len(names)} annotations that {reason}"
            problems.append(Problem(text, distinct))
    return _parse_classes(categories, used, path), list(images.values()), problems


def _parse_annotations(
    sections: dict[str, msgspec.Raw], path: Path
) -> tuple[list[_Annotation], list[int | str]]:
    """The usable annotations, and the image ids of the others. A regular file takes a fast path."""
    if not re.search(rb'"[Rr](otation|OTATION)"', memoryview(sections.get("annotations", b""))):
        with contextlib.suppress(UserError):
            return _parse_section(sections, "annotations", _Annotation, path), []
    usable, faulty = [], []
    key_for = functools.cache(lambda key: _ANNOTATION_KEYS.get(alphanumeric_key(key), ""))
    try:
        entries = msgspec.json.decode(sections["annotations"], type=list[msgspec.Raw])
    except msgspec.ValidationError as error:
        raise UserError(f"The annotations of {path} must be a list.") from error
    for entry in entries:
        fields = {}
        try:
            fields = {key_for(k): v for k, v in msgspec.json.decode(entry, type=dict).items()}
            usable.append(_repair_annotation(fields))
        except (msgspec.DecodeError, ValueError):
            faulty.append(_normalize_id(str(fields.get("image_id"))))
    return usable, faulty


def _repair_annotation(fields: dict[str, Any]) -> _Annotation:
    """Takes a missing box from its polygons, and applies CVAT's rotation."""
    outline, attributes = fields.get("segmentation"), fields.get("attributes")
    if not fields.get("bbox"):
        polygons = msgspec.convert(outline, list[list[float]], strict=False)
        points = [number for polygon in polygons for number in polygon]
        top, left, bottom, right = bounding_box(points[::2], points[1::2])
        fields["bbox"] = left, top, right - left, bottom - top
    annotation = msgspec.convert(fields, _Annotation, strict=False)
    if isinstance(attributes, dict) and not outline:  # an outline's box is not rotated
        named = {key.lower(): value for key, value in attributes.items()}
        with contextlib.suppress(ValueError):  # a user's own attribute of that name
            if degrees := parse_number(str(named.get("rotation", 0))):
                x, y, width, height = annotation.bbox
                top, left, bottom, right = rotated_hull((y, x, y + height, x + width), degrees)
                annotation.bbox, annotation.area = (left, top, right - left, bottom - top), None
    return annotation


def _read_sections(path: Path) -> dict[str, msgspec.Raw]:
    try:
        with open_text(path) as file:
            document = msgspec.json.decode(file.read(), type=dict[str, msgspec.Raw])
    except msgspec.ValidationError:
        document = {}
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid JSON: {error}. Look for a cut-off end, a comment, a stray comma "
            "or NaN."
        ) from error
    sections = {alphanumeric_key(key): section for key, section in document.items()}
    if not {"images", "categories"} <= sections.keys():
        raise UserError(f"{path} is not a COCO annotation file: it needs images and categories.")
    return sections


def _parse_section(
    sections: dict[str, msgspec.Raw], name: str, kind: type[Entry], path: Path
) -> list[Entry]:
    """A section's entries. The first one shows how their keys are spelt, such as FileName."""
    try:
        raw = msgspec.json.decode(sections.get(name, b"null"), type=list[msgspec.Raw] | None)
        if not raw:
            return []
        spelt = {alphanumeric_key(key): key for key in msgspec.json.decode(raw[0], type=dict)}
        fields = msgspec.structs.fields(kind)
        renamed: Any = msgspec.defstruct(
            kind.__name__,
            [(each.name, each.type, msgspec.field(default=each.default)) for each in fields],
            rename={x.name: spelt.get(alphanumeric_key(x.name), x.name) for x in fields},
            gc=False,
        )
        return msgspec.json.decode(sections[name], type=list[renamed], strict=False)
    except msgspec.DecodeError as error:
        reason = str(error).replace("`$", f"`{name}")
        raise UserError(f"The {name} of {path} do not follow the COCO format: {reason}.") from error


def _normalize_id(image_id: int | float | str) -> int | str:
    """One spelling for 7, 7.0 and "7"."""
    if isinstance(image_id, int):
        return image_id
    text = str(image_id).strip().removesuffix(".0")
    return int(text) if re.fullmatch(r"0|-?[1-9]\d{0,99}", text) else text


def _parse_classes(categories: list[_Category], used: set[int], path: Path) -> dict[int, str]:
    classes: dict[int, str] = {}
    for category in categories:
        # Roboflow lists the classes' common parent as one more class.
        is_dummy = (category.id not in used and category.supercategory == "none") and any(
            category.name in (other.supercategory, other.name)
            for other in categories
            if other is not category
        )
        name = clean_name(str(category.name))
        if not is_dummy and classes.setdefault(category.id, name) != name:
            raise UserError(
                f"In {path}, both {classes[category.id]} and {name} have the id {category.id}."
            )
    if undeclared := used - classes.keys():
        raise UserError(
            f"{path} has boxes of category {min(undeclared)}, which is not among its categories."
        )
    return dict(sorted(classes.items()))

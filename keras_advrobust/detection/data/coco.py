"""Reads COCO JSON."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.image_search import place_images
from keras_advrobust.detection.data.labels import set_from_files
from keras_advrobust.detection.data.raw_labels import Label, RawImage, tidy_name
from keras_advrobust.errors import UserError
from keras_advrobust.reading.split_names import simplified, split_of
from keras_advrobust.reading.text_files import open_text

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


def may_be_coco(path: Path) -> bool:
    """Exports put small files of notes beside the labels."""
    if not 0 < path.stat().st_size <= _SMALL_BYTES:  # an empty one is a failed export
        return True
    return b'"images"' in path.read_bytes().replace(b"\0", b"").lower()


def read_coco(path: Path, image_folder: Path | None = None) -> DetectionSet:
    """Without `image_folder`, the images are looked for in the usual places near `path`."""
    classes, images = _read_labels(path)
    problems = place_images(images, path, image_folder, split_of(path.name))
    return set_from_files(str(path), classes, images, problems)


def _read_labels(path: Path) -> tuple[dict[int, str], list[RawImage]]:
    sections = _sections(path)
    images: dict[int | str, RawImage] = {}
    for entry in _entries(sections, "images", _Image, path):
        if _plain(entry.id) in images:
            raise UserError(f"Two images in {path} have the id {entry.id}. Ids must be unique.")
        size = entry.height or 0, entry.width or 0
        images[_plain(entry.id)] = RawImage(entry.file_name.strip(), size, [])
    categories = _entries(sections, "categories", _Category, path)
    annotations = _entries(sections, "annotations", _Annotation, path)
    del sections  # which keep the whole text in memory
    for annotation in annotations:
        image = images.get(_plain(annotation.image_id))
        if image is None:
            raise UserError(
                f"{path} has a box on image {annotation.image_id}, which is not among its images."
            )
        x, y, width, height = annotation.bbox
        box, crowd = (y, x, y + height, x + width), bool(annotation.iscrowd)
        image.labels.append(Label(box, annotation.category_id, crowd, annotation.area or 0.0))
    used = {annotation.category_id for annotation in annotations}
    return _classes(categories, used, path), list(images.values())


def _sections(path: Path) -> dict[str, msgspec.Raw]:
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
    sections = {simplified(key): section for key, section in document.items()}
    if not {"images", "categories"} <= sections.keys():
        raise UserError(f"{path} is not a COCO annotation file: it needs images and categories.")
    return sections


def _entries(
    sections: dict[str, msgspec.Raw], name: str, kind: type[Entry], path: Path
) -> list[Entry]:
    """A section's entries. The first shows how their keys are spelt, as in FileName."""
    try:
        raw = msgspec.json.decode(sections.get(name, b"null"), type=list[msgspec.Raw] | None)
        if not raw:
            return []
        spelt = {simplified(key): key for key in msgspec.json.decode(raw[0], type=dict)}
        fields = msgspec.structs.fields(kind)
        respelt: Any = msgspec.defstruct(
            kind.__name__,
            [(each.name, each.type, msgspec.field(default=each.default)) for each in fields],
            rename={each.name: spelt.get(simplified(each.name), each.name) for each in fields},
            gc=False,
        )
        return msgspec.json.decode(sections[name], type=list[respelt], strict=False)
    except msgspec.DecodeError as error:
        reason = str(error).replace("`$", f"`{name}")
        raise UserError(f"The {name} of {path} do not follow the COCO format: {reason}.") from error


def _plain(image_id: int | float | str) -> int | str:
    """One spelling for 7, 7.0 and "7"."""
    if isinstance(image_id, int):
        return image_id
    text = str(image_id).strip().removesuffix(".0")
    return int(text) if re.fullmatch(r"0|-?[1-9]\d{0,99}", text) else text


def _classes(categories: list[_Category], used: set[int], path: Path) -> dict[int, str]:
    classes: dict[int, str] = {}
    for category in categories:
        # Roboflow lists the classes' common parent as one more class.
        is_dummy = (category.id not in used and category.supercategory == "none") and any(
            category.name in (other.supercategory, other.name)
            for other in categories
            if other is not category
        )
        name = tidy_name(str(category.name))
        if not is_dummy and classes.setdefault(category.id, name) != name:
            raise UserError(
                f"In {path}, both {classes[category.id]} and {name} have the id {category.id}."
            )
    if undeclared := used - classes.keys():
        raise UserError(
            f"{path} has boxes of category {min(undeclared)}, which is not among its categories."
        )
    return dict(sorted(classes.items()))

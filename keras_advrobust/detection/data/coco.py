"""Reads COCO JSON."""

import json
from pathlib import Path
from typing import Any

from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.labels import Label, RawImage, set_from_files, tidy_name
from keras_advrobust.detection.data.split_names import WHOLE, split_of
from keras_advrobust.errors import UserError, first_few


def read_coco(path: Path, image_folder: Path | None = None) -> DetectionSet:
    """Without `image_folder`, the images are looked for in the usual places near `path`."""
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(document, dict) or not {"images", "categories"} <= document.keys():
        raise UserError(f"{path} is not a COCO annotation file: it needs images and categories.")
    try:
        images = _images(document, path)
        classes = _classes(document, images, path)
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"An entry in {path} lacks the key {error}.") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"An entry in {path} does not follow the COCO format: {error}.") from error
    folder = image_folder or _find_image_folder(path, [image.name for image in images])
    for image in images:
        image.name = str(folder / image.name)
    return set_from_files(str(path), classes, images)


def _images(document: dict[str, Any], path: Path) -> list[RawImage]:
    images: dict[str, RawImage] = {}
    for entry in document["images"]:
        if str(entry["id"]) in images:
            raise UserError(f"Two images in {path} have the id {entry['id']}. Ids must be unique.")
        size = int(entry.get("height") or 0), int(entry.get("width") or 0)
        images[str(entry["id"])] = RawImage(entry["file_name"].replace("\\", "/"), size, [])
    for entry in document.get("annotations") or ():
        image = images.get(str(entry["image_id"]))
        if image is None:
            raise UserError(
                f"Annotation {entry.get('id')} in {path} belongs to image {entry['image_id']}, "
                "which is not among its images."
            )
        if len(entry["bbox"]) != 4:
            raise UserError(f"A bbox of {image.name} in {path} is not [x, y, width, height].")
        x, y, width, height = map(float, entry["bbox"])
        crowd, area = bool(int(entry.get("iscrowd") or 0)), float(entry.get("area") or 0)
        box = y, x, y + height, x + width
        image.labels.append(Label(box, int(entry["category_id"]), crowd, area))
    return list(images.values())


def _classes(document: dict[str, Any], images: list[RawImage], path: Path) -> dict[int, str]:
    used = {label.class_id for image in images for label in image.labels}
    categories = document["categories"]
    # Roboflow lists the classes' common parent as one more class.
    parents = {c.get("supercategory") for c in categories if c.get("supercategory") != c["name"]}
    classes = {
        int(category["id"]): tidy_name(str(category["name"]))
        for category in categories
        if int(category["id"]) in used
        or category.get("supercategory") != "none"
        or category["name"] not in parents | {c["name"] for c in categories if c is not category}
    }
    if undeclared := used - classes.keys():
        raise UserError(
            f"{path} has boxes of category {min(undeclared)}, which is not among its categories."
        )
    return dict(sorted(classes.items()))


def _find_image_folder(path: Path, names: list[str]) -> Path:
    """Splits often reuse file names, so a folder of another split is never taken."""
    split = path.stem.removeprefix("instances_")
    near = path.resolve().parent, path.resolve().parent.parent
    bases = [folder for base in near for folder in (base, base / "images") if folder.is_dir()]
    children = [child for base in bases for child in sorted(base.iterdir()) if child.is_dir()]
    own = split_of(path.name)
    usual = [base / place for base in near for place in ("", "images", "data", "JPEGImages")]
    choices = (
        [near[0]],
        [base / split for base in bases],
        [child for child in children if split_of(child.name) == own != WHOLE],
        *([folder] for folder in usual),
        [child for child in children if own == WHOLE or split_of(child.name) == WHOLE],
    )
    for folders in choices:
        fitting = {f for f in folders if any((f / name).is_file() for name in names[:10])}
        if len(fitting) > 1:
            raise UserError(
                f"The images of {path} could be in {first_few(sorted(fitting))}. "
                "Name their folder with --images."
            )
        if fitting:
            return fitting.pop()
    if not names:
        return path.parent
    raise UserError(
        f"Cannot find the images of {path}, such as {names[0]}. "
        f"Put them in {near[1] / split}, or name their folder with --images."
    )

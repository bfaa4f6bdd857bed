"""Checks the labels that a reader found, and builds the data set from them."""

import collections
import dataclasses
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from keras_advrobust.detection.data.dataset import DetectionSet, LabelledImage
from keras_advrobust.detection.data.sources import FileSource, ImageSource
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.images import FORMATS
from keras_advrobust.input_keys import key_of
from keras_advrobust.terminal import track

_DECODABLE = ("JPEG", "PNG", "BMP", "GIF", "WEBP")


class Label(NamedTuple):
    box: tuple[float, float, float, float]  # (ymin, xmin, ymax, xmax) in pixels
    class_id: int
    crowd: bool = False
    area: float = 0.0  # 0 stands for the box's own


@dataclasses.dataclass(slots=True)
class RawImage:
    name: str  # the file's path, unless the image lies in a record
    size: tuple[int, int]  # height and width as the labels state them, or zeros
    labels: list[Label]
    key: str = ""


def tidy_name(name: str) -> str:
    """One spelling for names that look alike: composed accents, and single plain spaces."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def upright_size(image: BinaryIO, name: str) -> tuple[int, int]:
    """An encoded image's height and width after its EXIF rotation, from its header alone."""
    try:
        with Image.open(image, formats=_DECODABLE) as opened:
            is_jpeg = opened.format in ("JPEG", "MPO")
            turned = is_jpeg and opened.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return opened.size if turned else opened.size[::-1]
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(
            f"Cannot read {name}: damaged, or not {FORMATS}. Replace it, or remove its labels."
        ) from error


def set_from_files(origin: str, classes: dict[int, str], images: list[RawImage]) -> DetectionSet:
    """Builds a set of loose image files, each of which must exist and have its stated size."""
    missing = [image.name for image in images if not Path(image.name).is_file()]
    if missing:
        raise UserError(
            f"{len(missing)} of the {len(images)} images of {origin} are missing: "
            f"{first_few(missing)}. Restore them, or name their folder with --images."
        )
    for image in track(images, "Checking images", len(images)):
        path = Path(image.name)
        with path.open("rb") as content:
            size, image.key = upright_size(content, image.name), key_of(path.name, content)
        if all(image.size) and image.size != size:
            raise UserError(
                f"{image.name} is {size[1]}×{size[0]} pixels, but {origin} says "
                f"{image.size[1]}×{image.size[0]}, so its boxes may not fit it. If the image was "
                "resized or rotated after labelling, restore it; if not, correct the stated size."
            )
        image.size = size
    return build_set(origin, classes, images, FileSource([image.name for image in images]))


def build_set(
    origin: str, classes: dict[int, str], images: Sequence[RawImage], source: ImageSource
) -> DetectionSet:
    """Clips boxes to their images and drops the empty ones, with a note for each kind."""
    if not images:
        raise UserError(f"{origin} lists no images.")
    repeated = [name for name, count in collections.Counter(classes.values()).items() if count > 1]
    if repeated:
        raise UserError(f"In {origin}, several class ids share the name {first_few(repeated)}.")
    index_of = {class_id: index for index, class_id in enumerate(classes)}
    owners = np.repeat(np.arange(len(images)), [len(image.labels) for image in images])
    labels = [label for image in images for label in image.labels]

    def names(rows: np.ndarray) -> str:
        return first_few([Path(images[owner].name).name for owner in np.unique(owners[rows])])

    stated = np.array([label.box for label in labels], np.float32).reshape(-1, 4)
    if (rows := np.nonzero(~np.isfinite(stated))[0]).size:
        raise UserError(f"{origin}: a box is not a number in {names(rows)}.")
    if len(stated) and stated.max() <= 1.01:
        raise UserError(f"The boxes of {origin} all lie within 0 to 1, but must be in pixels.")
    sizes = np.array([image.size for image in images], np.float32)[owners]
    boxes = stated.clip(0, np.tile(sizes, 2))
    sides = boxes[:, 2:] - boxes[:, :2]
    empty = (sides <= 0).any(1)
    overrun = (np.abs(boxes - stated) > 1).any(1) & ~empty
    notes = tuple(
        f"{origin}: {action.format(np.count_nonzero(rows))}, in {names(rows)}."
        for rows, action in [
            (empty, "left out {} boxes with no area inside the image"),
            (overrun, "clipped {} boxes that overrun the image"),
        ]
        if rows.any()
    )

    areas = np.array([label.area for label in labels], np.float32)
    columns = (
        boxes,
        np.array([index_of[label.class_id] for label in labels], np.int32),
        np.array([label.crowd for label in labels], bool),
        np.where(areas > 0, areas, sides.prod(1)),
    )
    starts = np.searchsorted(owners[~empty], np.arange(1, len(images)))
    per_image = zip(images, *(np.split(column[~empty], starts) for column in columns), strict=True)
    labelled = [LabelledImage(image.name, image.key, *fields) for image, *fields in per_image]
    return DetectionSet(origin, classes, labelled, source, notes)

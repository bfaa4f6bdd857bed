"""Checks a reader's labels against their images, and builds the data set."""

import collections
import os
from collections.abc import Sequence

import numpy as np

from keras_advrobust.detection.data.box_checks import checked_boxes, upright_boxes
from keras_advrobust.detection.data.dataset import DetectionSet, LabelledImage
from keras_advrobust.detection.data.problems import Problem, tell, unreadable
from keras_advrobust.detection.data.raw_labels import Content, Label, RawImage, look_at
from keras_advrobust.detection.data.sources import FileSource, ImageSource
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.reading.limits import MAX_BOXES_PER_IMAGE
from keras_advrobust.terminal import track

_MISSING = "is missing. Restore it, or name the images' folder with --images."


def set_from_files(
    origin: str, classes: dict[int, str], images: list[RawImage], problems: Sequence[Problem] = ()
) -> DetectionSet:
    """Builds a set of loose image files."""
    contents = [
        _look_at_file(image.name) for image in track(images, "Checking images", len(images))
    ]
    source = FileSource([image.name for image in images])
    return build_set(origin, classes, images, contents, source, problems)


def build_set(
    origin: str,
    classes: dict[int, str],
    images: Sequence[RawImage],
    contents: Sequence[Content | str],
    source: ImageSource,
    problems: Sequence[Problem] = (),
) -> DetectionSet:
    """The usable images and boxes, with a problem for each kind of the others.

    `contents` has what each image holds, or the reason why it cannot be read.
    """
    if not images:
        raise UserError(f"{origin} lists no images.")
    failures = collections.defaultdict(list)
    readable = {}
    for index, (image, content) in enumerate(zip(images, contents, strict=True)):
        if len(image.labels) > MAX_BOXES_PER_IMAGE:
            raise UserError(
                f"{origin} gives {image.name} {len(image.labels):,} boxes, and the limit is "
                f"{MAX_BOXES_PER_IMAGE:,}. Cut the image into tiles."
            )
        if isinstance(content, str):
            failures[content].append(image.name)
        else:
            readable[index] = content
    found = [*problems, *unreadable(origin, failures), *_class_name_problems(origin, classes)]
    if not readable:
        tell(found)
    if deep := [images[i].name for i, each in readable.items() if each.header.has_sixteen_bits]:
        found.append(Problem(f"{origin}: only the top 8 bits of 16 are read from", deep))
    kept = [images[index] for index in readable]
    labelled = _labelled_images(origin, classes, kept, list(readable.values()), found)
    return DetectionSet(origin, classes, labelled, source.subset(list(readable)), tuple(found))


def _labelled_images(
    origin: str,
    classes: dict[int, str],
    images: Sequence[RawImage],
    contents: Sequence[Content],
    problems: list[Problem],
) -> list[LabelledImage]:
    headers = [content.header for content in contents]
    owners = np.repeat(np.arange(len(images)), [len(image.labels) for image in images])
    stated = upright_boxes(origin, images, headers, owners, problems)
    sizes = np.array([header.size for header in headers], np.float32)[owners]
    names = np.array([image.name for image in images], object)[owners]
    boxes, usable = checked_boxes(origin, stated, sizes, names, problems)

    labels: list[Label] = [label for image in images for label in image.labels]
    index_of = {key: index for index, entry in enumerate(classes.items()) for key in entry}
    areas = np.array([label.area for label in labels], np.float32)
    columns = (
        boxes[usable],
        np.array([index_of[label.category] for label in labels], np.int32)[usable],
        np.array([label.crowd for label in labels], bool)[usable],
        np.where(areas > 0, areas, (boxes[:, 2:] - boxes[:, :2]).prod(1))[usable],
    )
    ends = np.searchsorted(owners[usable], np.arange(len(images) + 1)).tolist()
    labelled = []
    for image, content, rows in zip(images, contents, map(slice, ends, ends[1:]), strict=True):
        boxes, indices, crowd, areas = (column[rows] for column in columns)
        about = content.header.size, content.file_name, content.fingerprint
        labelled.append(
            LabelledImage(image.name, content.key, boxes, indices, crowd, areas, *about)
        )
    return labelled


def _look_at_file(path: str) -> Content | str:
    try:
        with open(path, "rb") as encoded:  # noqa: PTH123 (pathlib is slow for so many)
            return look_at(os.path.basename(path), encoded)  # noqa: PTH119
    except UserError as error:
        return str(error)
    except PermissionError:
        return "may not be opened. Check its permissions."
    except (OSError, ValueError):
        return _MISSING


def _class_name_problems(origin: str, classes: dict[int, str]) -> list[Problem]:
    if unnamed := [class_id for class_id, name in classes.items() if not name]:
        raise UserError(f"In {origin}, class {first_few(unnamed)} has an empty name. Give it one.")
    if repeated := [name for name, n in collections.Counter(classes.values()).items() if n > 1]:
        raise UserError(f"In {origin}, several class ids share the name {first_few(repeated)}.")
    spellings = collections.defaultdict(list)
    for name in classes.values():
        spellings[name.casefold().rstrip(".") or name].append(name)
    # They are not merged: in a set of letters or chess pieces, K is not k.
    alike = [name for names in spellings.values() if len(names) > 1 for name in names]
    text = f"{origin}: classes that differ only in letter case or a full stop are kept apart"
    return [Problem(text, alike, "If they are one class, spell it one way.")] if alike else []

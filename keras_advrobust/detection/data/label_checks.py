"""Checks a reader's labels against their images, and builds the data set."""

import collections
import os
from collections.abc import Sequence

import numpy as np

from keras_advrobust.detection.data.formats.base import Content, Label, RawImage, look_at
from keras_advrobust.detection.data.samples import (
    DetectionSet,
    FileSource,
    ImageSource,
    LabelledImage,
)
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.exif import FLIPS
from keras_advrobust.io.image_header import ImageHeader
from keras_advrobust.io.limits import MAX_BOXES_PER_IMAGE
from keras_advrobust.io.problems import Problem, tell, unreadable
from keras_advrobust.utils.terminal import track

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


_ENOUGH_TO_JUDGE = 10  # boxes


def upright_boxes(
    origin: str,
    images: Sequence[RawImage],
    headers: Sequence[ImageHeader],
    owners: np.ndarray,
    problems: list[Problem],
) -> np.ndarray:
    """Every box [N, 4] in its upright image's pixels. `owners` [N] has the images' indices."""
    boxes = np.array([label.box for image in images for label in image.labels]).reshape(-1, 4)
    stated = np.array([image.stated_size for image in images], float)
    stored = np.array([header.stored_size for header in headers])
    upright = np.array([header.size for header in headers])
    orientations = np.array([header.orientation for header in headers])
    in_fractions = np.array([image.in_fractions for image in images])

    # A tool that ignores EXIF rotation gives itself away by the size that it states.
    differs = stated.all(1) & (stated != upright).any(1)
    unturned = (stated == stored).all(1) & (orientations > 1)
    fits = in_fractions[owners] | (boxes[:, 2:] <= stored[owners] + 1).all(1)
    unturned &= (unturned & differs).any() and fits[unturned[owners]].all()
    frames = np.where(unturned[:, None], stored, upright)
    boxes *= np.tile(np.where(in_fractions[:, None], frames, 1), 2)[owners]
    rows = unturned[owners]
    boxes[rows] = turn_boxes(boxes[rows], orientations[owners[rows]], upright[owners[rows]])

    if names := [images[index].name for index in np.flatnonzero(unturned).tolist()]:
        text = f"{origin} states sizes from before the EXIF rotation, so the boxes are turned with"
        problems.append(Problem(text, names, "check_data's --output shows them."))
    if wrong := [
        f"{images[index].name} is {_shown(upright[index])}, not {_shown(stated[index])}"
        for index in np.flatnonzero(differs & ~unturned & ~in_fractions).tolist()
    ]:
        cure = "If an image was resized after labelling, restore it; if not, correct its size."
        problems.append(Problem(f"{origin} states {len(wrong)} wrong sizes", wrong, cure, True))
    return boxes


def turn_boxes(boxes: np.ndarray, orientations: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Moves boxes [N, 4] as EXIF orientations [N] move pixels. `sizes` [N, 2] are upright."""
    boxes = np.where(orientations[:, None] >= 5, boxes[:, [1, 0, 3, 2]], boxes)
    flips = np.tile(np.array(FLIPS)[orientations - 1], 2)
    return np.where(flips, np.tile(sizes, 2) - np.roll(boxes, 2, axis=1), boxes)


def checked_boxes(
    origin: str, stated: np.ndarray, sizes: np.ndarray, names: np.ndarray, problems: list[Problem]
) -> tuple[np.ndarray, np.ndarray]:
    """The boxes clipped to their images as float32 [N, 4], and which are usable [N].

    `sizes` [N, 2] and `names` [N] are those of each box's image.
    """

    def images_of(rows: np.ndarray) -> list[str]:
        return list(dict.fromkeys(names[rows]))

    boxes = stated.clip(0, np.tile(sizes, 2)).astype(np.float32)
    empty = ~np.all(boxes[:, 2:] > boxes[:, :2], axis=1)
    fractional = np.all(stated <= 1.01, axis=1) & ~empty
    overrun = np.any(np.abs(boxes - stated) > 1, axis=1) & ~empty

    def refuse_if(condition: object, rows: np.ndarray, text: str) -> None:
        if condition:
            raise UserError(
                f"{rows.sum()} of the {len(rows)} boxes of {origin} {text} "
                f"See {first_few(images_of(rows))}."
            )

    refuse_if(
        2 * fractional.sum() > len(boxes), fractional, "lie within 0 to 1, but must be in pixels."
    )
    if len(boxes) >= _ENOUGH_TO_JUDGE:
        refuse_if(
            empty.mean() > 0.5,
            empty,
            "have no area inside their images. Check their units and the order of their numbers.",
        )
        # A far corner that is taken for a size always exceeds the near one.
        refuse_if(
            overrun.mean() > 0.2 and (stated[:, 2:] >= 2 * stated[:, :2]).all(),
            overrun,
            "overrun their images. They seem to give a corner where a width and height belong.",
        )
    problems += [
        Problem(f"{origin}: {action.format(rows.sum())}", images_of(rows))
        for rows, action in [
            (empty, "left out {} boxes with no area inside the image"),
            (fractional, "left out {} boxes that are in fractions of 1, not in pixels"),
            (overrun, "clipped {} boxes that overrun the image"),
        ]
        if rows.any()
    ]
    return boxes, ~empty & ~fractional


def _shown(size: np.ndarray) -> str:
    return f"{size[1]:.0f}×{size[0]:.0f}"

"""Checks a reader's labels against their images, and builds the data set."""

import collections
import os
from collections.abc import Sequence

import numpy as np

from keras_advrobust.detection.data.formats.base import ImageInfo, Label, RawImage, read_image_info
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
from keras_advrobust.io.names import group_names
from keras_advrobust.io.problems import Problem, WithProblems, report_problems, unreadable_problems
from keras_advrobust.utils.terminal import track

_MISSING = "is missing. Restore it, or name the images' folder with `images`."
_MIN_BOXES_TO_REJECT = 10  # with fewer, most of them may be faulty by chance


def dataset_from_files(
    origin: str, classes: dict[int, str], images: list[RawImage], problems: Sequence[Problem] = ()
) -> DetectionSet:
    """Builds a data set from images whose names are the paths of their files."""
    infos = [_read_file_info(image.name) for image in track(images, "Checking images", len(images))]
    source = FileSource([image.name for image in images])
    return build_dataset(origin, classes, images, infos, source, problems)


def build_dataset(
    origin: str,
    classes: dict[int, str],
    images: Sequence[RawImage],
    infos: Sequence[ImageInfo | str],
    source: ImageSource,
    problems: Sequence[Problem] = (),
) -> DetectionSet:
    """Keeps the usable images and boxes, and records a problem for each kind of the others.

    `infos` has each image's header and keys, or the reason why it cannot be read.
    """
    if not images:
        raise UserError(f"{origin} lists no images.")
    failures = collections.defaultdict(list)
    readable = {}
    for index, (image, info) in enumerate(zip(images, infos, strict=True)):
        if len(image.labels) > MAX_BOXES_PER_IMAGE:
            raise UserError(
                f"{origin} gives {image.name} {len(image.labels):,} boxes, and the limit is "
                f"{MAX_BOXES_PER_IMAGE:,}. Cut the image into tiles."
            )
        if isinstance(info, str):
            failures[info].append(image.name)
        else:
            readable[index] = info
    found = [*problems, *unreadable_problems(origin, failures), *_check_names(origin, classes)]
    if not readable:
        report_problems(found)
    if sixteen_bit := [images[i].name for i, x in readable.items() if x.header.has_sixteen_bits]:
        found.append(Problem(f"{origin}: only the top 8 bits of 16 are read from", sixteen_bit))
    kept = [images[index] for index in readable]
    labelled, box_problems = _labelled_images(origin, classes, kept, list(readable.values()))
    source = source.subset(list(readable))
    return DetectionSet(origin, classes, labelled, source, (*found, *box_problems))


def _labelled_images(
    origin: str, classes: dict[int, str], images: Sequence[RawImage], infos: Sequence[ImageInfo]
) -> WithProblems[list[LabelledImage]]:
    headers = [info.header for info in infos]
    owners = np.repeat(np.arange(len(images)), [len(image.labels) for image in images])
    stated, size_problems = _to_upright_pixels(origin, images, headers, owners)
    sizes = np.array([header.size for header in headers], np.float32)[owners]
    names = np.array([image.name for image in images], object)[owners]
    boxes, usable, box_problems = _clip_boxes(origin, stated, sizes, names)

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
    for image, info, rows in zip(images, infos, map(slice, ends, ends[1:]), strict=True):
        boxes, indices, crowd, areas = (column[rows] for column in columns)
        about = info.header.size, info.file_name, info.content_key
        labelled.append(LabelledImage(image.name, info.key, boxes, indices, crowd, areas, *about))
    return labelled, size_problems + box_problems


def _read_file_info(path: str) -> ImageInfo | str:
    try:
        with open(path, "rb") as encoded:  # noqa: PTH123 (pathlib is slow for so many)
            return read_image_info(os.path.basename(path), encoded)  # noqa: PTH119
    except UserError as error:
        return str(error)
    except PermissionError:
        return "may not be opened. Check its permissions."
    except (OSError, ValueError):
        return _MISSING


def _check_names(origin: str, classes: dict[int, str]) -> list[Problem]:
    if unnamed := [class_id for class_id, name in classes.items() if not name]:
        raise UserError(f"In {origin}, class {first_few(unnamed)} has an empty name. Give it one.")
    if repeated := [name for name, n in collections.Counter(classes.values()).items() if n > 1]:
        raise UserError(f"In {origin}, several class ids share the name {first_few(repeated)}.")
    groups = group_names(classes.values(), lambda name: name.casefold().rstrip(".") or name)
    # They are not merged: in a set of letters or chess pieces, K is not k.
    alike = [name for names in groups if len(names) > 1 for name in names]
    text = f"{origin}: classes that differ only in letter case or a full stop are kept apart"
    return [Problem(text, alike, "If they are one class, spell it one way.")] if alike else []


def _to_upright_pixels(
    origin: str, images: Sequence[RawImage], headers: Sequence[ImageHeader], owners: np.ndarray
) -> WithProblems[np.ndarray]:
    """All boxes [N, 4] in their upright images' pixels. `owners` [N] are their images' indices."""
    boxes = np.array([label.box for image in images for label in image.labels]).reshape(-1, 4)
    stated = np.array([image.stated_size for image in images], float)
    stored = np.array([header.stored_size for header in headers])
    upright = np.array([header.size for header in headers])
    orientations = np.array([header.orientation for header in headers])
    in_fractions = np.array([image.in_fractions for image in images])

    # A labelling tool that ignores EXIF rotation states the stored size, not the upright one.
    differs = stated.all(1) & (stated != upright).any(1)
    ignores_exif = (stated == stored).all(1) & (orientations > 1)
    fits = in_fractions[owners] | (boxes[:, 2:] <= stored[owners] + 1).all(1)
    ignores_exif &= (ignores_exif & differs).any() and fits[ignores_exif[owners]].all()
    frames = np.where(ignores_exif[:, None], stored, upright)
    boxes *= np.tile(np.where(in_fractions[:, None], frames, 1), 2)[owners]
    rows = ignores_exif[owners]
    boxes[rows] = orient_boxes(boxes[rows], orientations[owners[rows]], upright[owners[rows]])

    problems = []
    if names := [images[index].name for index in np.flatnonzero(ignores_exif).tolist()]:
        text = f"{origin} states sizes from before the EXIF rotation, so the boxes are turned with"
        problems.append(Problem(text, names, "check_data draws them if given `output`."))
    if wrong := [
        f"{images[index].name} is {_format_size(upright[index])}, not {_format_size(stated[index])}"
        for index in np.flatnonzero(differs & ~ignores_exif & ~in_fractions).tolist()
    ]:
        hint = "If an image was resized after labelling, restore it; if not, correct its size."
        problems.append(Problem(f"{origin} states {len(wrong)} wrong sizes", wrong, hint, True))
    return boxes, problems


def orient_boxes(boxes: np.ndarray, orientations: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Moves boxes [N, 4] as EXIF orientations [N] move pixels. `sizes` [N, 2] are upright."""
    boxes = np.where(orientations[:, None] >= 5, boxes[:, [1, 0, 3, 2]], boxes)
    flips = np.tile(np.array(FLIPS)[orientations - 1], 2)
    return np.where(flips, np.tile(sizes, 2) - np.roll(boxes, 2, axis=1), boxes)


def _clip_boxes(
    origin: str, stated: np.ndarray, sizes: np.ndarray, names: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[Problem]]:
    """The boxes clipped to their images, float32 [N, 4], which are usable, bool [N], and problems.

    `sizes` [N, 2] and `names` [N] are those of each box's image.
    """

    def names_of(rows: np.ndarray) -> list[str]:
        return list(dict.fromkeys(names[rows]))

    boxes = stated.clip(0, np.tile(sizes, 2)).astype(np.float32)
    empty = ~np.all(boxes[:, 2:] > boxes[:, :2], axis=1)
    fractional = np.all(stated <= 1.01, axis=1) & ~empty
    overrun = np.any(np.abs(boxes - stated) > 1, axis=1) & ~empty

    def reject_if(condition: object, rows: np.ndarray, text: str) -> None:
        if condition:
            raise UserError(
                f"{rows.sum()} of the {len(rows)} boxes of {origin} {text} "
                f"See {first_few(names_of(rows))}."
            )

    reject_if(
        2 * fractional.sum() > len(boxes), fractional, "lie within 0 to 1, but must be in pixels."
    )
    if len(boxes) >= _MIN_BOXES_TO_REJECT:
        reject_if(
            empty.mean() > 0.5,
            empty,
            "have no area inside their images. Check their units and the order of their numbers.",
        )
        # If xmax was read as a width, the result is always at least twice xmin.
        reject_if(
            overrun.mean() > 0.2 and (stated[:, 2:] >= 2 * stated[:, :2]).all(),
            overrun,
            "overrun their images. They seem to give a corner where a width and height belong.",
        )
    problems = [
        Problem(f"{origin}: {action.format(rows.sum())}", names_of(rows))
        for rows, action in [
            (empty, "left out {} boxes with no area inside the image"),
            (fractional, "left out {} boxes that are in fractions of 1, not in pixels"),
            (overrun, "clipped {} boxes that overrun the image"),
        ]
        if rows.any()
    ]
    return boxes, ~empty & ~fractional, problems


def _format_size(size: np.ndarray) -> str:
    return f"{size[1]:.0f}×{size[0]:.0f}"

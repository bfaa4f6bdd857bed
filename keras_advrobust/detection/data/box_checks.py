"""Puts boxes on their upright images, and finds those that cannot be right."""

from collections.abc import Sequence

import numpy as np

from keras_advrobust.detection.data.problems import Problem
from keras_advrobust.detection.data.raw_labels import RawImage
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.reading.exif import FLIPS
from keras_advrobust.reading.image_header import ImageHeader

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

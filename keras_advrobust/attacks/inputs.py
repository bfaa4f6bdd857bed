"""Checks what a caller hands to an attack, and brings it to one form."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from keras_advrobust.errors import UserError

_ROUNDING = 1e-5  # resizing can overshoot [0, 1] by this much
_SMALLEST_LIKELY_EPSILON = 0.1  # 8/255 and 16/255 are below it


def checked_images(images: ArrayLike) -> np.ndarray:
    """Returns a float32 copy, [N, H, W, C] in [0, 1]."""
    array = np.asarray(images)
    if array.ndim != 4 or not array.size:
        raise UserError(
            f"The images have shape {array.shape}. Pass at least one, as [count, height, width, "
            "channels]; a single image is image[None]."
        )
    if array.dtype.kind in "iub":
        raise UserError(
            f"The images are {array.dtype}, but attacks need floats in [0, 1]. For 8-bit images, "
            'pass images.astype("float32") / 255.'
        )
    array = array.astype(np.float32)
    low, high = array.min(), array.max()
    if np.isnan(low):
        raise UserError("The images contain NaN. Remove or repair those images.")
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        raise UserError(
            f"The images range from {low:g} to {high:g}, but attacks need [0, 1]. Divide 8-bit "
            "values by 255, and move any other scaling into the model as its first layer."
        )
    return np.clip(array, 0, 1, out=array)


def checked_labels(labels: ArrayLike, image_count: int, class_count: int) -> np.ndarray:
    """Turns class numbers [N] or [N, 1], or one-hot rows [N, classes], into int32 [N]."""
    array = np.asarray(labels)
    if array.shape == (image_count, class_count):
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise UserError("The label rows are not one-hot. Pass labels.argmax(axis=1).")
        array = array.argmax(1)
    if array.shape not in ((image_count,), (image_count, 1)):
        raise UserError(
            f"The labels have shape {array.shape}. Pass {image_count} class numbers, one per "
            f"image, or one-hot rows of shape {(image_count, class_count)}."
        )
    unknown = array[~np.isin(array, range(class_count))]
    if unknown.size:
        raise UserError(
            f"The label {unknown.tolist()[0]!r} is no class of this model. Pass class numbers "
            f"from 0 to {class_count - 1}."
        )
    return array.reshape(-1).astype(np.int32)


def check_epsilon(epsilon: float) -> None:
    if not 0 <= epsilon <= 255:
        raise UserError(f"epsilon is {epsilon}. Give it in 8-bit levels, from 0 to 255.")
    if 0 < epsilon < _SMALLEST_LIKELY_EPSILON:
        warnings.warn(
            f"epsilon counts 8-bit levels, so {epsilon:g} is almost no attack. "
            f"Did you mean epsilon={epsilon * 255:.3g}?",
            stacklevel=3,
        )

"""Checks of common settings. `name` is shown as given, so quote an argument in backticks."""

from pathlib import Path

from keras_advrobust.errors import UserError
from keras_advrobust.utils.files import AnyPath, any_path

_MIN_IMAGE_SIDE = 32


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise UserError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_positive(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not value > 0:
        raise UserError(f"{name} must be a number above 0, not {value!r}.")


def require_data(data: str | Path | None) -> AnyPath:
    if data is None:
        raise UserError("There is no data to train on. Give yours with `data=PATH`.")
    return any_path(data)


def height_and_width(image_size: int | tuple[int, int]) -> tuple[int, int]:
    sides = tuple(image_size) if isinstance(image_size, tuple | list) else (image_size, image_size)
    if len(sides) != 2:
        raise UserError(f"`image_size` must be a number or (height, width), not {image_size!r}.")
    for side in sides:
        require_count("`image_size`", side, _MIN_IMAGE_SIDE)
    return sides[0], sides[1]

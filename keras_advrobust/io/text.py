"""Reads the text files that describe a data set, and the numbers in them."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from keras_advrobust.errors import UserError
from keras_advrobust.io.limits import MAX_SET_FILE_BYTES, require_size

_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d?,\d{3}")


@contextlib.contextmanager
def open_text(path: Path, limit: int = MAX_SET_FILE_BYTES) -> Iterator[TextIO]:
    require_size(path, limit)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        form = "'CSV UTF-8'" if path.suffix.lower() == ".csv" else "UTF-8"
        raise UserError(f"{path} is not UTF-8 text. Save it as {form}.") from error


def read_lines(path: Path, limit: int = MAX_SET_FILE_BYTES) -> list[tuple[int, str]]:
    """The number and the stripped text of each line that is neither blank nor a # comment."""
    with open_text(path, limit) as file:
        lines = enumerate(map(str.strip, file), start=1)
        return [(number, line) for number, line in lines if line and not line.startswith("# ")]


def parse_number(text: str) -> float:
    """Accepts a decimal point or a decimal comma. A ValueError's message is for the user."""
    try:
        number = float(text)
    except ValueError:
        text = unicodedata.normalize("NFKC", text)
        if _THOUSANDS_OR_DECIMALS.fullmatch(text.strip()):
            raise ValueError(
                f"{text!r} could have a decimal comma or a thousands separator. Write it as "
                f"{text.replace(',', '.')} or {text.replace(',', '')}"
            ) from None
        number = math.nan
        with contextlib.suppress(ValueError):
            number = float(text.replace(",", "."))
    if not math.isfinite(number):
        raise ValueError(f"{text!r} is not a number")
    return number


def normalize_number(text: str) -> str:
    """Turns 101.0 and 1.01e+02, as spreadsheets and NumPy write ids, into 101. Other text stays."""
    if re.fullmatch(r"\d{1,15}([.,]0+|([.,]\d+)?[eE]\+0\d)", text):
        number = float(text.replace(",", "."))
        return str(int(number)) if number.is_integer() else text
    return unicodedata.normalize("NFKC", text) if text.isdecimal() else text

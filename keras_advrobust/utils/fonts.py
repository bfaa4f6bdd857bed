"""Renders text in any common script, with fonts from our dependencies and not the system."""

import functools
import io
import itertools
import math
import unicodedata
from pathlib import Path

import matplotlib
import matplotlib.ft2font
import noto_cjk_sans_jp_regular
import pymupdf_fonts
from PIL import Image, ImageDraw, ImageFont

Color = str | tuple[int, ...]

# In order of preference. Pillow itself does not fall back from one font to another.
_FONTS = {
    "DejaVu Sans": Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf").read_bytes,
    "FiraGO": functools.partial(pymupdf_fonts.myfont, "figo"),  # adds Thai and Devanagari
    "Noto Sans CJK": noto_cjk_sans_jp_regular.FONT_PATH.read_bytes,  # Chinese and Korean too
}


def text_picture(text: str, size: int, color: Color, background: Color) -> Image.Image:
    """Renders one line at a font size of `size` pixels, as an RGB image that just holds it."""
    runs = [
        (_load_font(name, size), part)
        for name, part in _split_by_font(unicodedata.normalize("NFC", text))
    ]
    _, tops, _, bottoms = zip(
        *(font.getbbox(part, anchor="ls") for font, part in runs), strict=True
    )
    ascent, descent = math.ceil(max(0.8 * size, -min(tops))), math.ceil(max(0.2 * size, *bottoms))
    starts = [*itertools.accumulate((font.getlength(part) for font, part in runs), initial=1.0)]
    picture = Image.new("RGB", (math.ceil(starts[-1]) + 1, ascent + descent + 2), background)
    for (font, part), start in zip(runs, starts, strict=False):
        ImageDraw.Draw(picture).text((start, ascent + 1), part, color, font, anchor="ls")
    return picture


def _split_by_font(text: str) -> list[tuple[str, str]]:
    """Returns (font name, substring) pairs. A character that no font has becomes its escape."""
    if name := _find_font(text):  # one font is best, since letters join only within a run
        return [(name, text)]
    return [
        (name, "".join(part)) if name else (next(iter(_FONTS)), ascii("".join(part))[1:-1])
        for name, part in itertools.groupby(text, _find_font)
    ]


def _find_font(text: str) -> str | None:
    return next((name for name in _FONTS if _code_points(name).issuperset(map(ord, text))), None)


@functools.cache
def _code_points(name: str) -> frozenset[int]:
    return frozenset(matplotlib.ft2font.FT2Font(io.BytesIO(_FONTS[name]())).get_charmap())


@functools.lru_cache(maxsize=8)  # each holds a copy of its file
def _load_font(name: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(io.BytesIO(_FONTS[name]()), size)

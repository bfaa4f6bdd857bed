"""Draws detections on a picture."""

import colorsys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from keras_advrobust.utils.fonts import text_picture

_HUE_STEP = 0.618034  # the golden ratio gives neighbouring class ids distant hues


def draw_detections(
    pixels: np.ndarray, detections: Sequence[Mapping[str, Any]], min_line_width: int = 1
) -> Image.Image:
    """Draws what `Detector.predict` returns on uint8 RGB [H, W, 3]. `score` may be absent."""
    picture = Image.fromarray(pixels)
    draw = ImageDraw.Draw(picture)
    unit = max(min_line_width, round(max(picture.size) / 400))
    for detection in reversed(detections):  # the best ends up on top
        top, left, bottom, right = detection["box"]
        hue = detection["class_id"] * _HUE_STEP % 1
        color = tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.65, 1))
        draw.rectangle((left, top, right, bottom), outline=color, width=unit)
        score = f" {detection['score']:.2f}" if "score" in detection else ""
        label = text_picture(detection["class_name"] + score, max(10, 6 * unit), "black", color)
        x, y = max(0, min(left, picture.width - label.width)), max(0, top + 1 - label.height)
        picture.paste(label, (int(x), int(y)))
    return picture

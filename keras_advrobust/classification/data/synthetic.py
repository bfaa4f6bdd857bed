"""Generates the demo's data: drawn chest slices, half of them with grey patches in the lungs."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from keras_advrobust.utils.files import atomic_path

_SIDE = 96
_SLICES_PER_PATIENT = 3


def generate_phantoms(folder: str = "data/phantoms", patients: int = 300) -> str:
    """Writes the slices and their CSV index unless `folder` exists. Returns the index's path.

    Args:
        folder: Where to write them.
        patients: The number of patients, each with three slices.
    """
    if not Path(folder).exists():
        rng = np.random.default_rng(0)
        rows = [("path", "label", "patient", "split")]
        with atomic_path(Path(folder)) as draft:
            for patient in range(patients):
                label = ("clear", "opacity")[patient % 2]
                split = {0: "test", 1: "val"}.get(patient // 2 % 8, "train")
                (draft / split / label).mkdir(parents=True, exist_ok=True)
                for number in range(_SLICES_PER_PATIENT):
                    path = f"{split}/{label}/{patient:03}_{number}.png"
                    _draw_slice(rng, label == "opacity").save(draft / path)
                    rows.append((path, label, f"p{patient:03}", split))
            with (draft / "index.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows(rows)
    return str(Path(folder, "index.csv"))


def _draw_slice(rng: np.random.Generator, has_opacity: bool) -> Image.Image:
    picture = Image.new("L", (_SIDE, _SIDE))
    draw = ImageDraw.Draw(picture)

    def ellipse(centre: np.ndarray, radii: np.ndarray, grey: float) -> None:
        draw.ellipse([*(centre - radii), *(centre + radii)], round(grey))

    middle = _SIDE / 2 + rng.uniform(-6, 6, 2)
    ellipse(middle, rng.uniform((39, 32), (46, 42)), rng.uniform(205, 235))
    for side in -1, 1:
        lung = middle + np.array([side * 19, 0]) + rng.uniform(-3, 3, 2)
        ellipse(lung, rng.uniform((14, 21), (18, 28)), rng.uniform(15, 35))
        if has_opacity:
            centre = lung + rng.uniform((-2, -8), (2, 8))
            ellipse(centre, rng.uniform((9, 12), (12, 17)), rng.uniform(100, 130))
    for _ in range(40):  # vessels, ribs and gas, which make each slice unlike the others
        spot = middle + rng.uniform(-36, 36, 2)
        ellipse(spot, rng.uniform(1.5, 3.5, 2), rng.choice([0, 255]))
    smooth = np.asarray(picture.filter(ImageFilter.GaussianBlur(0.8)))
    return Image.fromarray((smooth + rng.normal(0, 6, smooth.shape)).clip(0, 255).astype("uint8"))

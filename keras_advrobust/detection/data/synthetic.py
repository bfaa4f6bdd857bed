"""Generates the demo's data: coloured shapes on noisy backgrounds, in COCO's layout."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from keras_advrobust.utils.files import atomic_path, write_json

CLASSES = {1: "disc", 2: "square", 5: "triangle"}  # ids with a gap, as COCO's have


def generate_shapes(folder: str = "data/shapes", train: int = 800, others: int = 60) -> str:
    """Writes the data set unless `folder` exists, and returns `folder`.

    Args:
        folder: Where to write it.
        train: The number of training images.
        others: The number of validation images, and of test images.
    """
    if not Path(folder).exists():
        with atomic_path(Path(folder)) as draft:
            rng = np.random.default_rng(0)
            for split, count in ("train", train), ("val", others), ("test", others):
                _write_split(draft, split, count, rng)
    return folder


def _write_split(root: Path, split: str, count: int, rng: np.random.Generator) -> None:
    (root / split).mkdir(parents=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(count):
        picture, objects = _draw_scene(rng)
        name = f"{image_id:04}.jpg"
        picture.save(root / split / name, quality=92)
        images.append(
            {"id": image_id, "file_name": name, "width": picture.width, "height": picture.height}
        )
        for item in objects:
            annotations.append({"id": len(annotations) + 1, "image_id": image_id} | item)
    categories = [{"id": class_id, "name": name} for class_id, name in CLASSES.items()]
    document = {"images": images, "annotations": annotations, "categories": categories}
    write_json(root / "annotations" / f"instances_{split}.json", document)


def _draw_scene(rng: np.random.Generator) -> tuple[Image.Image, list[dict[str, Any]]]:
    width, height = rng.integers(200, 257, 2).tolist()
    clouds = Image.fromarray(rng.integers(10, 110, (4, 4, 3), np.uint8))
    picture = clouds.resize((width, height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(picture)
    objects = []
    for quadrant in rng.permutation(4)[: rng.integers(1, 5)].tolist():
        side = int(rng.integers(60, 96))
        x = quadrant % 2 * (width // 2) + int(rng.integers(width // 2 - side))
        y = quadrant // 2 * (height // 2) + int(rng.integers(height // 2 - side))
        right, bottom = x + side - 1, y + side - 1
        class_id = int(rng.choice(list(CLASSES)))
        color = tuple(rng.integers(120, 256, 3).tolist())
        if CLASSES[class_id] == "triangle":
            draw.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], color)
        else:
            fill = draw.ellipse if CLASSES[class_id] == "disc" else draw.rectangle
            fill((x, y, right, bottom), color)
        box = [x, y, side, side]
        objects.append({"category_id": class_id, "bbox": box, "area": side**2, "iscrowd": 0})
    noisy = np.asarray(picture) + rng.normal(0, 6, (height, width, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), objects

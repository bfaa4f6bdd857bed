"""Prints the time and memory that a COCO-size set, and a tenth of it, add before the first step.

    python benchmarks/large_annotations.py [--shares=0.1,1]

The annotation file has COCO's counts, keys and polygons, and is about as large (450 MB). Each image
is a blank 640×480 JPEG that was just written, so the disk's speed plays no part.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

IMAGES, BOXES, CLASSES = 118_000, 860_000, 80
HEIGHT, WIDTH = 480, 640
_POLYGON_POINTS, _DISTINCT_POLYGONS = 24, 1000


def write_set(root: Path, split: str, images: int, boxes: int) -> None:
    random = np.random.default_rng(images)
    (root / split).mkdir(parents=True)
    (root / "annotations").mkdir(exist_ok=True)
    Image.new("RGB", (WIDTH, HEIGHT)).save(root / "photo.jpg")
    photo = (root / "photo.jpg").read_bytes()
    entries = []
    for index in range(images):
        name = f"{index:012}.jpg"
        # The bytes after the picture keep the files from being copies of one another.
        (root / split / name).write_bytes(photo + f"{split}{index}".encode())
        url = f"http://example.org/{split}/{name}"
        entries.append(
            {"id": index, "file_name": name, "height": HEIGHT, "width": WIDTH, "license": 1}
            | {"coco_url": url, "flickr_url": url, "date_captured": "2013-11-14 11:18:45"}
        )
    polygons = random.uniform(0, HEIGHT, (_DISTINCT_POLYGONS, 1, 2 * _POLYGON_POINTS)).round(2)
    outlines = [json.dumps(polygon) for polygon in polygons.tolist()]
    owners = random.integers(images, size=boxes).tolist()
    corners = random.uniform([0, 0, 4, 4], [320, 240, 320, 240], (boxes, 4)).round(2).tolist()
    categories = [{"id": key, "name": f"class {key}"} for key in range(CLASSES)]
    with (root / f"annotations/instances_{split}.json").open("w") as file:
        file.write(f'{{"images": {json.dumps(entries)}, "annotations": [')
        for index, (owner, box) in enumerate(zip(owners, corners, strict=True)):
            file.write(
                f'{"," if index else ""}{{"segmentation": {outlines[index % _DISTINCT_POLYGONS]}, '
                f'"area": {box[2] * box[3] / 2}, "iscrowd": {int(index % 97 == 0)}, '
                f'"image_id": {owner}, "bbox": {box}, "category_id": {index % CLASSES}, '
                f'"id": {index}}}'
            )
        file.write(f'], "categories": {json.dumps(categories)}}}')


def measure(root: Path) -> dict[str, float]:
    """From the path to the first batch, after TensorFlow and the network are ready."""
    from keras_advrobust.cli.process import prepare_process

    prepare_process()
    from keras_advrobust.detection import EfficientDet, open_for_training, training_batches
    from keras_advrobust.detection.data.anchor_fit import unfit_boxes

    network, size = EfficientDet(CLASSES), (512, 512)
    memory, start, cpu_start = _peak_mb(), time.perf_counter(), time.process_time()
    training, _ = open_for_training(root)
    unfit_boxes(training, network.anchors(size), size)
    next(iter(training_batches(training, network, size, batch_size=4)))
    return {
        "images": len(training),
        "boxes": sum(len(image.boxes) for image in training.images),
        "file_mb": round((root / "annotations/instances_train.json").stat().st_size / 1e6),
        "wall_s": round(time.perf_counter() - start, 1),
        "cpu_s": round(time.process_time() - cpu_start, 1),
        "added_mb": round(_peak_mb() - memory),
    }


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shares", default="0.1,1", help="Sizes, as multiples of COCO's.")
    for scale in map(float, parser.parse_args().shares.split(",")):
        # A fresh process for each step, so that one's peak memory does not hide another's.
        pool = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
        with pool, tempfile.TemporaryDirectory() as folder:
            for split, part in ("train", scale), ("val", scale * 5000 / IMAGES):
                counts = round(part * IMAGES), round(part * BOXES)
                pool.apply(write_set, (Path(folder), split, *counts))
            print(json.dumps({"share": scale} | pool.apply(measure, (Path(folder),))), flush=True)


if __name__ == "__main__":
    main()

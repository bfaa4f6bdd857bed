"""Writes format_1.tar.xz: two small runs, their data, and what their release made of them.

Run it with a checkout of 86f8ed1 first on PYTHONPATH. Neither data set gives its splits.
"""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from keras_advrobust.classification.data.phantoms import generate_phantoms
from keras_advrobust.detection.data.shapes import generate_shapes

import keras_advrobust
from keras_advrobust.cli import main

ARCHIVE = Path(__file__).resolve().with_name("format_1.tar.xz")
SETTINGS = {
    "detection": ["demo.gin", "IMAGE_SIZE=64", "EfficientDet.anchor_scale=2.5", "BATCH_SIZE=4"],
    "classification": ["demo_cap.gin", "IMAGE_SIZE=32", "DeiT.width=24", "ATTACK_STEPS=2"],
}
STEPS = 150


def write_data():
    generate_shapes("detection/data", train=24, others=0)
    for split in "val", "test":
        Path(f"detection/data/{split}").rmdir()
        Path(f"detection/data/annotations/instances_{split}.json").unlink()
    for path in Path(generate_phantoms(patients=16)).parent.glob("*/*/*.png"):
        os.renames(path, Path("classification/data", *path.parts[-2:]))


def train(task, run, steps):
    config, *params = *SETTINGS[task], f"STEPS={steps}", "train.evaluations=1"
    flags = [f"--gin_params={param}" for param in params]
    assert (
        main(["train", f"--gin_file={config}", f"--data={task}/data", f"--model_dir={run}", *flags])
        == 0
    )


def record(task):
    run, data, further = f"{task}/run", f"{task}/data", f"{task}/further"
    train(task, run, STEPS)
    shutil.copytree(run, further)
    train(task, further, STEPS + 2)
    model = keras_advrobust.load(run)
    image = sorted(path for path in Path(data).rglob("*") if path.suffix in (".png", ".jpg"))[0]
    options = {"split": "val"} if task == "detection" else {"attacks": ["none"]}
    expected = {
        "image": str(image.relative_to(task)),
        "prediction": model.predict(image),
        "options": options,
        "metrics": model.evaluate(data, **options),
        "further_prediction": keras_advrobust.load(further, last=True).predict(image),
    }
    Path(task, "expected.json").write_text(json.dumps(expected))
    shutil.rmtree(further)
    for events in Path(run).rglob("events.*"):  # their names hold the host's
        events.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_data()
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for task in SETTINGS:
                record(task)
                archive.add(task)

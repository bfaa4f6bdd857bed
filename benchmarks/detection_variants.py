"""Trains a very small detector briefly with each variant of Det-AdvProp, and compares them.

    python benchmarks/detection_variants.py BCCD OUT

It shows that each variant learns, and is far too small to rank them. Run again, it resumes.
"""

import argparse
from pathlib import Path

from keras_advrobust.cli import main as command

SMALL = (
    *("EfficientDet.variant='tiny'", "EfficientDet.anchor_scale=3.0", "BACKBONE_WEIGHTS=None"),
    *("IMAGE_SIZE=(128, 160)", "STEPS=200", "LEARNING_RATE=1e-2", "train.evaluations=1"),
)
OVERLAYS = "loc", "cls", "det", "3bn", "object_anchors", "single_bn", "fast"
RUNS = {
    "vanilla": ["--gin_file=bccd_vanilla.gin"],
    "ntg": ["--gin_file=bccd_ntg.gin"],
    "tg": ["--gin_file=bccd_ntg.gin", "--gin_params=MaxMaxAttack.targeted=True"],
    "two_steps": [
        "--gin_file=bccd_ntg.gin",
        "--gin_params=ATTACK_STEPS=2",
        "--gin_params=EPSILON=2",
    ],
    **{name: ["--gin_file=bccd_ntg.gin", f"--gin_file=variants/{name}.gin"] for name in OVERLAYS},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    data, small = f"--data={options.data}", [f"--gin_params={param}" for param in SMALL]
    folders = {name: f"--model_dir={options.output / name}" for name in RUNS}
    commands = [["train", data, folders[name], *flags, *small] for name, flags in RUNS.items()]
    report = f"--output={options.output / 'comparison'}"
    for arguments in *commands, ["evaluate", data, *folders.values(), "--attacks=fgsm", report]:
        if status := command(arguments):
            raise SystemExit(status)


if __name__ == "__main__":
    main()

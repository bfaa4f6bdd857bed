"""Writes peer_outputs.npz: what imagecorruptions-imaug makes of generated images.

Needs that package and its dependencies. Run: python -m tests.corruptions.make_peer_outputs
"""

from pathlib import Path

import numpy as np

from benchmarks.corruptions_peer import DETERMINISTIC, error_statistics, peer_corrupt
from keras_advrobust.corruptions import NAMES, SEVERITIES, VALIDATION_NAMES

OUTPUTS = Path(__file__).with_name("peer_outputs.npz")
EVERY_NAME = *NAMES, *VALIDATION_NAMES
RANDOM = [name for name in EVERY_NAME if name not in DETERMINISTIC]
SEEDS = range(100)


def scene(height, width):
    """Gradients under hard-edged boxes, some black or white, with fine grain in the lower half."""
    random = np.random.default_rng(0)
    rows, columns = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    image = 255 * np.dstack([rows, columns, 1 - rows * columns])
    for colour in [*random.uniform(0, 255, (20, 3)), 0, 255]:
        top, left = random.uniform(0, 0.9, 2)
        image[(abs(rows - top) < 0.1) & (abs(columns - left) < 0.08)] = colour
    image += random.uniform(-20, 20, image.shape) * (rows > 0.5)[..., None]
    return image.clip(0, 255).astype(np.uint8)


SMALL = scene(42, 53)


def statistics_over_seeds(corrupt, name, severity):
    """[2, statistics]: the mean and the deviation."""
    # These three work differently on an image larger than a photograph or a coarse grid.
    image = scene(330, 400) if name in ("frost", "fog", "elastic_transform") else scene(96, 128)
    rows = [error_statistics(image, corrupt(image, name, severity, seed)) for seed in SEEDS]
    return np.array([np.mean(rows, axis=0), np.std(rows, axis=0)])


def main():
    arrays = {}
    for name in *DETERMINISTIC, "motion_blur":
        arrays[f"{name}/pixels"] = [peer_corrupt(SMALL, name, level, 0) for level in SEVERITIES]
    for name in RANDOM:
        arrays[f"{name}/statistics"] = [
            statistics_over_seeds(peer_corrupt, name, level) for level in SEVERITIES
        ]
    np.savez_compressed(OUTPUTS, **arrays)


if __name__ == "__main__":
    main()

"""Small CT sets and linear classifiers, whose answers can be worked out."""

import keras
import numpy as np
from PIL import Image

from keras_advrobust.classification import Preprocessing, SliceClassifier

SIDE = 8
CLASSES = ("dark", "light")


def write_slices(folder, levels, classes=CLASSES, side=SIDE, stem="slice"):
    """A textured slice around each grey level of each class. Returns the index."""
    rows, random = ["path,label,patient"], np.random.default_rng(0)
    for label, name in enumerate(classes):
        for level in levels[label]:
            texture = random.integers(0, 21, (side // 2, side))
            pixels = (level + np.vstack([texture, -texture])).astype(np.uint8)
            path = folder / f"{stem}{len(rows)}.png"
            folder.mkdir(exist_ok=True)
            Image.fromarray(pixels).save(path)
            rows.append(f"{path.name},{name},{len(rows)}")
    (folder / "index.csv").write_text("\n".join(rows))
    return folder / "index.csv"


def brightness_model(threshold=128.5, classes=CLASSES, **options):
    """Answers the second class where the mean grey level is above `threshold`."""
    dense = keras.layers.Dense(2, name="head")
    layers = [keras.Input((SIDE, SIDE, 3), name="slices"), keras.layers.Flatten(name="flat"), dense]
    network = keras.Sequential(layers, name="brightness")
    kernel = np.tile([0, 10 / (SIDE * SIDE * 3)], (SIDE * SIDE * 3, 1))
    dense.set_weights([kernel, np.array([0, -10 * threshold / 255])])
    return SliceClassifier(network, classes, Preprocessing(SIDE), **options)

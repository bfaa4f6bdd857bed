"""Small data sets and linear models, whose predictions can be worked out."""

import json

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_advrobust.classification import Preprocessing, SliceClassifier

SIDE = 8  # of a classifier's input
SIZE = (16, 16)  # of a detector's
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
    (folder / "index.csv").write_text("\n".join(rows), "utf-8")
    return folder / "index.csv"


def brightness_model(threshold=128.5, classes=CLASSES, **options):
    """Predicts the second class where the mean grey level is above `threshold`."""
    dense = keras.layers.Dense(2, name="head")
    layers = [keras.Input((SIDE, SIDE, 3), name="slices"), keras.layers.Flatten(name="flat"), dense]
    network = keras.Sequential(layers, name="brightness")
    kernel = np.tile([0, 10 / (SIDE * SIDE * 3)], (SIDE * SIDE * 3, 1))
    dense.set_weights([kernel, np.array([0, -10 * threshold / 255])])
    return SliceClassifier(network, classes, Preprocessing(SIDE), **options)


class Patches(keras.Model):
    """A linear detector with an anchor on each of four patches."""

    antialias = False
    padding_color = (0.5, 0.5, 0.5)

    def __init__(self, num_classes):
        super().__init__()
        self.heads = [keras.layers.Dense(4 * width) for width in (num_classes, 4)]
        self(tf.zeros([1, *SIZE, 3]))

    def anchors(self, size):
        return np.array([[y, x, y + 8, x + 8] for y in (0, 8) for x in (0, 8)], np.float32)

    def call(self, images):
        flat = tf.reshape(images - 0.5, [-1, 16 * 16 * 3])
        logits, deltas = (tf.reshape(head(flat), [-1, 4, head.units // 4]) for head in self.heads)
        return {"class_logits": logits, "box_codes": deltas}


def write_boxes(folder, images):
    """Noise with a box of a random class on two of `Patches`' anchors. Returns the COCO file."""
    random = np.random.default_rng(0)
    for index in range(images):
        Image.fromarray(random.integers(256, size=(*SIZE, 3), dtype=np.uint8)).save(
            folder / f"{index}.png"
        )
    labels = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(images)],
        "categories": [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}],
        "annotations": [
            {"image_id": index, "category_id": int(random.integers(2)), "bbox": [at, at, 8, 8]}
            for index in range(images)
            for at in (0, 8)
        ],
    }
    (folder / "labels.json").write_text(json.dumps(labels))
    return folder / "labels.json"

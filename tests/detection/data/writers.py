"""Writes the same small data set in each format."""

import csv
import io
import json

import numpy as np
import tensorflow as tf
from PIL import Image

NAMES = {0: "ant", 3: "bee", 7: "café moth"}


def make_scenes(seed=0, counts=(2, 0, 130, 1)):
    """A list of (file name, JPEG bytes, height, width, [(class id, box)]); the second is grey."""
    random, scenes = np.random.default_rng(seed), []
    for number, count in enumerate(counts):
        height, width = random.integers(40, 90, 2).tolist()
        encoded = io.BytesIO()
        picture = Image.new("RGB", (width, height), (20 * number,) * 3)
        picture.convert("L" if number == 1 else "RGB").save(encoded, "JPEG")
        corners = random.integers(0, 20, (count, 2))
        boxes = np.hstack([corners, corners + random.integers(2, 20, (count, 2))]).tolist()
        objects = [(list(NAMES)[index % 3], box) for index, box in enumerate(boxes)]
        scenes.append((f"image {number}.jpg", encoded.getvalue(), height, width, objects))
    return scenes


def write_images(folder, scenes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, encoded, *_ in scenes:
        (folder / name).write_bytes(encoded)


def write_coco(folder, scenes, edit=lambda document: None, name="labels.json"):
    write_images(folder, scenes)
    document = {
        "images": [
            {"id": 2**40 + number, "file_name": file, "height": height, "width": width}
            for number, (file, _, height, width, _) in enumerate(scenes)
        ],
        "annotations": [
            {"image_id": 2**40 + number, "category_id": class_id, "bbox": [x, y, r - x, b - y]}
            for number, scene in enumerate(scenes)
            for class_id, (y, x, b, r) in scene[-1]
        ],
        "categories": [{"id": key, "name": value} for key, value in NAMES.items()],
    }
    edit(document)
    (folder / name).write_text(json.dumps(document))
    return folder / name


def write_voc(folder, scenes):
    write_images(folder / "JPEGImages", scenes)
    (folder / "Annotations").mkdir()
    for name, _, height, width, objects in scenes:
        items = "".join(
            f"<object><name>{NAMES[class_id]}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
            for class_id, (y, x, bottom, right) in objects
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        text = f"<annotation><filename>{name}</filename>{size}{items}</annotation>"
        (folder / "Annotations" / name).with_suffix(".xml").write_text(text, encoding="utf-8")
    return folder


def write_records(folder, scenes, edit=lambda features: None):
    folder.mkdir(parents=True, exist_ok=True)
    for shard, part in enumerate([scenes[:1], scenes[1:]]):
        with tf.io.TFRecordWriter(str(folder / f"set-{shard}.tfrecord")) as writer:
            for name, encoded, height, width, objects in part:
                example = tf.train.Example()
                features = example.features.feature
                features["image/encoded"].bytes_list.value.append(encoded)
                features["image/filename"].bytes_list.value.append(name.encode())
                for class_id, box in objects:
                    features["image/object/class/label"].int64_list.value.append(class_id)
                    text = NAMES[class_id].encode()
                    features["image/object/class/text"].bytes_list.value.append(text)
                    fractions = np.divide(box, [height, width] * 2)
                    for key, value in zip(("ymin", "xmin", "ymax", "xmax"), fractions, strict=True):
                        features[f"image/object/bbox/{key}"].float_list.value.append(value)
                edit(features)
                writer.write(example.SerializeToString())
    return folder


def write_yolo_labels(folder, scenes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, _, height, width, objects in scenes:
        lines = [
            f"{list(NAMES).index(key)} {(x + r) / 2 / width} {(y + b) / 2 / height} "
            f"{(r - x) / width} {(b - y) / height}\n"
            for key, (y, x, b, r) in objects
        ]
        (folder / name).with_suffix(".txt").write_text("".join(lines))


def write_names(path):
    path.write_text("\n".join(NAMES.values()), encoding="utf-8")


def write_yolo(folder, scenes):
    """As Label Studio exports it."""
    write_images(folder / "images", scenes)
    write_yolo_labels(folder / "labels", scenes)
    write_names(folder / "classes.txt")
    (folder / "notes.json").write_text('{"categories": [], "info": {}}')
    return folder


def write_cvat(folder, scenes):
    write_images(folder / "images", scenes)
    images = "".join(
        f'<image name="{name}" width="{width}" height="{height}">'
        + "".join(
            f'<box label="{NAMES[key]}" xtl="{x}" ytl="{y}" xbr="{right}" ybr="{bottom}"/>'
            for key, (y, x, bottom, right) in objects
        )
        + "</image>"
        for name, _, height, width, objects in scenes
    )
    (folder / "annotations.xml").write_text(f"<annotations>{images}</annotations>", "utf-8")
    return folder


def table_rows(scenes, open_images=False):
    """A header and a row for each box. An image with no box has a row with its name alone."""
    rows = [["filename", "class", "xmin", "ymin", "xmax", "ymax"]]
    if open_images:
        rows = [["ImageID", "LabelName", "XMin", "YMin", "XMax", "YMax"]]
    for name, _, height, width, objects in scenes:
        name = name.removesuffix(".jpg") if open_images else name
        scale = [width, height] * 2 if open_images else 1
        boxes = [
            [name, NAMES[key], *np.divide([x, y, right, bottom], scale).tolist()]
            for key, (y, x, bottom, right) in objects
        ]
        rows += boxes or [[name, "", "", "", "", ""]]
    return rows


def write_table(folder, scenes, open_images=False):
    write_images(folder / "images", scenes)
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(table_rows(scenes, open_images))
    return folder


def write_open_images(folder, scenes):
    return write_table(folder, scenes, open_images=True)


WRITERS = (
    write_coco,
    write_voc,
    write_records,
    write_yolo,
    write_cvat,
    write_table,
    write_open_images,
)


def assert_holds(dataset, scenes):
    """The set has the scenes' images, classes and boxes, in any order of images."""
    by_name = {image.file_name: image for image in dataset.images}
    assert sorted(by_name) == sorted(scene[0] for scene in scenes)
    names = list(dataset.classes.values())
    for name, _, height, width, objects in scenes:
        image = by_name[name]
        assert image.size == (height, width)
        assert [names[index] for index in image.classes] == [NAMES[key] for key, _ in objects]
        expected = np.reshape([box for _, box in objects], (-1, 4))
        np.testing.assert_allclose(image.boxes, expected, atol=1e-3)

import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from keras_advrobust.detection.anchors import anchor_boxes
from keras_advrobust.detection.data.anchor_fit import best_overlaps, unfit_boxes
from keras_advrobust.detection.data.datasets import open_for_evaluation, open_for_training
from keras_advrobust.detection.data.inspection import inspect_dataset
from keras_advrobust.detection.data.label_checks import orient_boxes
from keras_advrobust.errors import UserError
from keras_advrobust.utils.terminal import log
from tests.detection.data.writers import (
    make_scenes,
    write_coco,
    write_images,
    write_records,
    write_voc,
    write_yolo,
)


def turned_by(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def extent_after_pillows_turn(size, box, orientation):
    mask = np.zeros(size, np.uint8)
    mask[box[0] : box[2], box[1] : box[3]] = 1
    picture = Image.fromarray(mask)
    picture.info["exif"] = turned_by(orientation).tobytes()
    left, top, right, bottom = ImageOps.exif_transpose(picture).getbbox()
    return [top, left, bottom, right]


@given(st.integers(1, 8), *[st.integers(0, 9)] * 2, *[st.integers(10, 20)] * 2)
def test_boxes_turn_as_pixels_do(orientation, top, left, bottom, right):
    box, upright = [top, left, bottom, right], (30, 20) if orientation >= 5 else (20, 30)
    turned = orient_boxes(np.array([box]), np.array([orientation]), np.array([upright]))
    assert turned.tolist() == [extent_after_pillows_turn((20, 30), box, orientation)]


@pytest.mark.parametrize("write", [write_coco, write_yolo])
def test_boxes_lie_on_the_upright_photo(write, tmp_path):
    scenes = make_scenes()
    path = write(tmp_path, scenes)
    name, _, height, width, objects = scenes[0]
    Image.new("RGB", (height, width)).save(next(tmp_path.rglob(name)), exif=turned_by(6))
    boxes = open_for_evaluation(path).images[0].boxes
    np.testing.assert_allclose(boxes, [box for _, box in objects], atol=1e-4)


def test_boxes_from_a_tool_that_ignores_exif_turn_with_the_photo(tmp_path):
    scenes, orientations = make_scenes(counts=[2, 2, 2]), (8, 3, 1)
    path = write_coco(tmp_path, scenes)
    for (name, _, height, width, _), orientation in zip(scenes, orientations, strict=True):
        Image.new("RGB", (width, height)).save(tmp_path / name, exif=turned_by(orientation))
    dataset = open_for_evaluation(path)
    for image, scene, orientation in zip(dataset.images, scenes, orientations, strict=True):
        expected = [extent_after_pillows_turn(scene[2:4], box, orientation) for _, box in scene[4]]
        assert image.boxes.tolist() == expected
    assert len(dataset.problems[0].items) == 2


def test_every_bad_file_is_named_at_once_and_stops_training(tmp_path):
    scenes = make_scenes(counts=[3] * 6)
    photos = write_voc(tmp_path, scenes) / "JPEGImages"
    (photos / "image 0.jpg").unlink()
    (photos / "image 1.jpg").write_bytes(scenes[1][1][:10])
    (photos / "image 2.jpg").write_bytes(scenes[2][1][:-20])
    Image.new("RGB", (99, 99)).save(photos / "image 3.jpg")
    Image.new("RGB", (9, 9)).save(photos / "spare.png")
    problems = inspect_dataset(tmp_path).problems
    expected = [
        (r"image 0\.jpg\. Each is missing", True),
        (r"image 1\.jpg\. Each is damaged", True),
        (r"image 3\.jpg is 99×99", True),
        (r"image 2\.jpg\. Each is damaged", True),
        (r"^1 images .* left out: .*spare\.png", False),
    ]
    for problem, (pattern, is_fatal) in zip(problems, expected, strict=True):
        assert re.search(pattern, str(problem))
        assert problem.is_fatal == is_fatal
    with pytest.raises(UserError, match=r"image 0\.jpg"):
        open_for_training(tmp_path)


@pytest.mark.parametrize("write", [write_voc, write_records])
def test_training_warns_of_copies_and_absent_classes(write, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    scenes = make_scenes(counts=[2, 2])
    write(tmp_path / "train", scenes)
    write(tmp_path / "val", [("renamed.jpg", *scenes[1][1:]), *make_scenes(1, [3])])
    open_for_training(tmp_path)
    warnings = "\n".join(r.message for r in caplog.records if r.levelno == logging.WARNING)
    assert re.search(
        r"1 images are in the train and val splits: .*image 1\.jpg.* = .*renamed", warnings
    )
    assert "train split has no boxes of 1 classes, which cannot be learnt: café moth" in warnings


def test_images_that_share_their_size_and_middle_are_not_called_copies(tmp_path):
    for shade, split in enumerate(["train", "val"]):
        folder = write_yolo(tmp_path / split, make_scenes(counts=[3])) / "images"
        (folder / "image 0.jpg").unlink()
        picture = Image.new("RGB", (200, 200))
        picture.putpixel((0, 0), (shade,) * 3)
        picture.save(folder / "image 0.bmp")
    assert inspect_dataset(tmp_path).problems == []


def test_images_of_another_split_never_replace_missing_ones(tmp_path):
    write_images(tmp_path / "train", make_scenes())
    (tmp_path / "annotations").mkdir()
    labels = write_coco(tmp_path / "val", make_scenes()).rename(tmp_path / "annotations/val.json")
    shutil.rmtree(tmp_path / "val")
    with pytest.raises(UserError, match="Cannot find the images"):
        open_for_evaluation(labels)


@given(st.lists(st.tuples(st.floats(1, 300), st.floats(1, 300)), min_size=1, max_size=5))
def test_best_overlaps_match_the_iou_of_centred_boxes(sides):
    def iou(one, other):
        low, high = np.maximum(-one / 2, -other / 2), np.minimum(one / 2, other / 2)
        return (high - low).prod() / (one.prod() + other.prod() - (high - low).prod())

    sides, shapes = np.array(sides), np.array([[32.0, 32], [20, 90], [200, 100]])
    expected = [max(iou(side, shape) for shape in shapes) for side in sides]
    np.testing.assert_allclose(best_overlaps(sides, shapes), expected)


def test_small_and_long_boxes_are_distinguished_at_the_networks_size(tmp_path):
    boxes = [0, 0, 30, 30], [0, 0, 2, 2], [0, 0, 2, 40]
    scenes = [(*s[:4], [(0, box)]) for s, box in zip(make_scenes(), boxes, strict=False)]
    dataset = open_for_evaluation(write_coco(tmp_path, scenes))

    def unfit(side):
        anchors = anchor_boxes((side, side), range(3, 8), 4.0, (1, 2, 0.5))
        return {
            re.search(r"too \w+", problem.text)[0]: [Path(name).name for name in problem.items]
            for problem in unfit_boxes(dataset, anchors, (side, side))
        }

    assert unfit(384) == {"too small": ["image 1.jpg"], "too long": ["image 2.jpg"]}
    assert unfit(1024) == {"too long": ["image 2.jpg"]}

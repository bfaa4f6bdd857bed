import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from keras_advrobust.detection.data.splits import check_data, open_for_evaluation
from keras_advrobust.errors import UserError
from tests.detection.data.writers import NAMES, make_scenes, write_coco, write_records, write_voc


@pytest.mark.parametrize("write", [write_coco, write_voc, write_records])
@settings(max_examples=8)
@given(st.integers(0, 1000), st.lists(st.integers(0, 130), min_size=2, max_size=4))
def test_each_format_gives_back_what_was_written(write, seed, counts):
    scenes = make_scenes(seed, counts)
    with tempfile.TemporaryDirectory() as folder:
        dataset = open_for_evaluation(write(Path(folder), scenes))
        assert [data for _, data in dataset.source.read()] == [scene[1] for scene in scenes]
    names = list(dataset.classes.values())
    for image, (*_, objects) in zip(dataset.images, scenes, strict=True):
        assert [names[index] for index in image.classes] == [NAMES[key] for key, _ in objects]
        expected = np.reshape([box for _, box in objects], (-1, 4))
        np.testing.assert_allclose(image.boxes, expected, atol=1e-3)


@pytest.mark.parametrize("write", [write_coco, write_records])
def test_class_ids_stay_the_datas_own(write, tmp_path):
    assert open_for_evaluation(write(tmp_path, make_scenes())).classes == NAMES


def test_crowd_empty_and_overrunning_boxes_are_counted(tmp_path):
    def edit(document):
        first, second, third, *_ = document["annotations"]
        first["iscrowd"] = 1
        second["bbox"][2] = 0
        third["bbox"][2] = 500

    summary = check_data(write_coco(tmp_path, make_scenes(), edit))
    assert (summary["boxes"], summary["crowd_boxes"], summary["empty_images"]) == (131, 1, 2)
    left_out, clipped = summary["problems"]
    assert "no area" in left_out
    assert "image 0.jpg" in left_out
    assert "image 2.jpg" in clipped


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d["annotations"][0].update(category_id=99), "category 99"),
        (lambda d: d["annotations"][0].update(image_id=5), "image 5"),
        (lambda d: d["annotations"][0].pop("bbox"), "lacks the key 'bbox'"),
        (lambda d: d["annotations"][0].update(bbox=[1, 2, float("nan"), 4]), "not a number"),
        (lambda d: [a.update(bbox=[0.1, 0.1, 0.5, 0.5]) for a in d["annotations"]], "in pixels"),
        (lambda d: d["images"][3].update(file_name="gone.jpg"), r"missing: .*gone\.jpg"),
        (lambda d: d["images"][0].update(width=999), r"image 0\.jpg is .* says 999"),
        (lambda d: d["images"][1].update(id=2**40), "must be unique"),
        (lambda d: d["categories"][1].update(name="ant"), "share the name ant"),
        (lambda d: d.pop("images"), "not a COCO annotation file"),
    ],
)
def test_faulty_coco_is_explained(edit, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_for_evaluation(write_coco(tmp_path, make_scenes(), edit))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda f: f["image/object/class/label"].int64_list.value.append(0), "2 boxes and 3"),
        (lambda f: f["image/encoded"].Clear(), "holds no image"),
    ],
)
def test_faulty_records_are_named(edit, message, tmp_path):
    with pytest.raises(UserError, match=f"image 0.jpg in record 1 of set-0.tfrecord .*{message}"):
        open_for_evaluation(write_records(tmp_path, make_scenes(), edit))


def test_boxes_lie_on_the_upright_photo(tmp_path):
    scenes = make_scenes()
    path = write_coco(tmp_path, scenes)
    name, _, height, width, objects = scenes[0]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (height, width)).save(tmp_path / name, exif=exif)
    assert open_for_evaluation(path).images[0].boxes.tolist() == [box for _, box in objects]


@pytest.mark.parametrize("kept", [10, -20])
def test_a_damaged_image_is_named(kept, tmp_path):
    write_voc(tmp_path, make_scenes())
    path = tmp_path / "JPEGImages/image 2.jpg"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"image 2\.jpg: damaged"):
        check_data(tmp_path)


@pytest.mark.parametrize(
    ("path", "images", "boxes", "classes"),
    [
        ("bccd", 364, 4886, 3),
        ("coco_val2017/annotations/instances_val2017.json", 50, 377, 80),
        ("coco_val2017/annotations/instances_minimal_keys.json", 80, 804, 80),
        ("voc2012_100", 100, 273, 20),
        ("roboflow_chess", 6, 81, 13),
    ],
)
def test_real_sets(shared, path, images, boxes, classes):
    summary = check_data(shared / "data/detection" / path)
    assert (summary["images"], summary["boxes"], len(summary["classes"])) == (
        images,
        boxes,
        classes,
    )

import json
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_advrobust.detection.data.datasets import open_for_evaluation
from keras_advrobust.detection.data.inspection import inspect_dataset
from keras_advrobust.detection.data.layouts import find_layout
from keras_advrobust.errors import UserError
from tests.detection.data import writers
from tests.detection.data.writers import (
    NAMES,
    WRITERS,
    assert_holds,
    make_scenes,
    write_coco,
    write_records,
    write_voc,
)


def check_data(path):
    inspection = inspect_dataset(path)
    return inspection.summary() | {"problems": list(map(str, inspection.problems))}


@pytest.mark.parametrize("write", WRITERS)
@settings(max_examples=6)
@given(st.integers(0, 1000), st.lists(st.integers(0, 130), min_size=2, max_size=4))
def test_each_format_gives_back_what_was_written(write, seed, counts):
    scenes = make_scenes(seed, counts)
    with tempfile.TemporaryDirectory() as folder:
        dataset = open_for_evaluation(write(Path(folder), scenes))
        assert [data for _, data in dataset.source.read()] == [scene[1] for scene in scenes]
    assert_holds(dataset, scenes)


@pytest.mark.parametrize("write", [write for write in WRITERS if write is not write_records])
def test_names_are_found_in_any_letter_case_and_form_of_accent(write, tmp_path):
    scenes = [(f"Été v1.{name}", *rest) for name, *rest in make_scenes()]
    data = write(tmp_path, scenes)
    renamed = {s[0]: unicodedata.normalize("NFD", s[0]).replace(".jpg", ".JPG") for s in scenes}
    for path in list(tmp_path.rglob("*.jpg")):
        path.rename(path.with_name(renamed[path.name]))
    assert_holds(open_for_evaluation(data), [(renamed[name], *rest) for name, *rest in scenes])


@pytest.mark.parametrize("write", [write_coco, write_records])
def test_class_ids_stay_the_datas_own(write, tmp_path):
    assert open_for_evaluation(write(tmp_path, make_scenes())).classes == NAMES


def test_crowd_empty_and_overrunning_boxes_are_counted(tmp_path):
    def edit(document):
        first, second, third, fourth, *_ = document["annotations"]
        first["iscrowd"] = 1
        second["bbox"][2] = 0
        third["bbox"][2] = 500
        fourth["bbox"] = [0.1, 0.1, 0.5, 0.5]

    summary = check_data(write_coco(tmp_path, make_scenes(), edit))
    assert (summary["boxes"], summary["crowd_boxes"], summary["empty_images"]) == (130, 1, 2)
    left_out, fractional, clipped = summary["problems"]
    assert "1 boxes that are in fractions" in fractional
    assert "no area" in left_out
    assert "image 0.jpg" in left_out
    assert "image 2.jpg" in clipped


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d["annotations"][0].update(category_id=99), "category 99"),
        (lambda d: [a.update(image_id=5) for a in d["annotations"]], "unlisted images: image 5"),
        (lambda d: [a.pop("bbox") for a in d["annotations"]], "133 of the 133 .* lack a box"),
        (lambda d: d["annotations"][0].update(bbox=[1, 2, float("nan"), 4]), "not valid JSON.*NaN"),
        (lambda d: [a.update(bbox=[0.1, 0.1, 0.5, 0.5]) for a in d["annotations"]], "in pixels"),
        (
            lambda d: [d["images"][n].update(file_name=f"{n}gone.jpg") for n in (1, 2)],
            r"gone\.jpg. Each is missing",
        ),
        (lambda d: d["images"][0].update(width=999), r"image 0\.jpg is .*, not 999"),
        (lambda d: d["images"][1].update(id=2**40), "must be unique"),
        (lambda d: d["categories"][1].update(name="ant"), "share the name ant"),
        (lambda d: d["categories"][1].update(id=0), "both ant and bee have the id 0"),
        (lambda d: [a["bbox"].__setitem__(0, 500) for a in d["annotations"]], "no area inside"),
        (lambda d: [a.update(bbox=[40, 40, 70, 70]) for a in d["annotations"]], "give a corner"),
        (
            lambda d: d["images"][1].update(file_name="old/image 0.jpg"),
            "both 'image 0.jpg' and 'old",
        ),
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
        (
            lambda f: f["image/object/bbox/xmax"].float_list.value.__setitem__(slice(2), [9, 9]),
            "in pixels",
        ),
        (lambda f: f["image/encoded"].Clear(), "holds no image"),
    ],
)
def test_faulty_records_are_reported(edit, message, tmp_path):
    with pytest.raises(UserError, match=f"image 0.jpg in record 1 of set-0.tfrecord .*{message}"):
        open_for_evaluation(write_records(tmp_path, make_scenes(), edit))


def test_a_record_may_have_a_file_name_as_its_source_id(tmp_path):
    def edit(features):
        features["image/source_id"].bytes_list.value.append(b"IMG_1.jpg")

    assert_holds(open_for_evaluation(write_records(tmp_path, make_scenes(), edit)), make_scenes())


@settings(max_examples=12)
@given(
    top=st.sampled_from(["", "\ufeff", "\n"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    case=st.sampled_from([str, str.upper, lambda key: key.title().replace("_", "")]),
    number=st.sampled_from([int, str, float]),
    folder=st.sampled_from(["", "C:\\My data\\", "../../media/upload/1/"]),
)
def test_json_saved_in_any_way_gives_the_same_set(top, newline, case, number, folder):
    def respelt(value):
        if isinstance(value, dict):
            return {case(key): respelt(item) for key, item in value.items()}
        if isinstance(value, list):
            return [respelt(item) for item in value]
        if isinstance(value, str):
            return folder + value if value.endswith(".jpg") else value
        return number(value)

    scenes = make_scenes(counts=[3, 0])
    with tempfile.TemporaryDirectory() as scratch:
        path = write_coco(Path(scratch), scenes)
        text = json.dumps(respelt(json.loads(path.read_text())), indent=1, ensure_ascii=False)
        path.write_text(top + text, "utf-8", newline=newline)
        assert_holds(open_for_evaluation(path), scenes)


@pytest.mark.parametrize("write", [write_voc, writers.write_cvat])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: f"\ufeff<?xml version='1.0'?>\r\n<!-- <a> -->{text}".encode(),
        lambda text: f"\n<?xml version='1.0' encoding='latin-1'?>{text}".encode("latin-1"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("annotation", "Annotation").replace("xtl", "XTL").encode(),
        lambda text: text.replace("</xm", ",0 </xm").replace("image 0", "D:\\a\\image 0").encode(),
    ],
)
def test_xml_saved_in_any_way_gives_the_same_set(write, save, tmp_path):
    scenes = make_scenes(counts=[3, 0])
    for path in write(tmp_path, scenes).rglob("*.xml"):
        path.write_bytes(save(path.read_text("utf-8")))
    assert_holds(open_for_evaluation(tmp_path), scenes)


def test_cvat_subsets_polygons_rotations_and_other_shapes(tmp_path):
    scenes = make_scenes(counts=[0, 0])
    for subset, scene in zip(["Train", "Validation"], scenes, strict=True):
        writers.write_images(tmp_path / "images" / subset, [("a.jpg", scene[1])])
    (tmp_path / "annotations.xml").write_text(
        """<annotations>
          <meta><project><labels><label><name>unused</name></label></labels></project></meta>
          <image name="a.jpg" subset="Train">
            <polygon label="ant" points="5,9;20,4;12,30"/>
            <box label="ant" xtl="10" ytl="15" xbr="30" ybr="25" rotation="90"/>
            <points label="ant" points="1,1"/>
          </image>
          <image name="a.jpg" subset="Validation"/>
        </annotations>"""
    )
    train = open_for_evaluation(tmp_path, "train")
    np.testing.assert_allclose(train.images[0].boxes, [[4, 5, 30, 20], [10, 15, 30, 25]], atol=1e-5)
    assert train.classes == {1: "ant", 2: "unused"}
    assert str(train.problems[0]).endswith("left out 1 <points> shapes: a.jpg.")
    assert open_for_evaluation(tmp_path).images[0].size == scenes[1][2:4]


@pytest.mark.parametrize(
    "fault",
    [
        {"bbox": []},
        {"bbox": None},
        {"bbox": [1, 2, None, 4]},
        {"bbox": [1, 2, 3]},
        {"category_id": None},
        {"image_id": 5},
    ],
)
def test_one_bad_coco_annotation_is_left_out_and_reported(fault, tmp_path):
    scenes = make_scenes(counts=[1, 1])
    dataset = open_for_evaluation(
        write_coco(tmp_path, scenes, lambda d: d["annotations"][1].update(fault))
    )
    assert_holds(dataset, [scenes[0], (*scenes[1][:4], [])])
    (problem,) = dataset.problems
    assert problem.items == ["image 5" if "image_id" in fault else "image 1.jpg"]


def test_one_bad_voc_object_is_left_out_and_reported(tmp_path):
    scenes = make_scenes(counts=[1, 1])
    path = write_voc(tmp_path, scenes) / "Annotations/image 1.xml"
    path.write_text(path.read_text().replace("<object>", "<object><name>a</name></object><object>"))
    (tmp_path / "Annotations/settings.xml").write_text("<settings/>")
    dataset = open_for_evaluation(tmp_path)
    assert_holds(dataset, scenes)
    assert [Path(each.items[0]).name for each in dataset.problems] == [path.name, "settings.xml"]


@pytest.mark.parametrize(
    ("fields", "box"),
    [
        ({"attributes": {"rotation": 90.0}}, [10, 15, 30, 25]),
        ({"attributes": {"rotation": "left"}}, [15, 10, 25, 30]),
        ({"attributes": {"rotation": 90}, "segmentation": {"counts": [1]}}, [15, 10, 25, 30]),
        ({"bbox": [], "segmentation": [[5, 9, 20, 4, 12, 30]]}, [4, 5, 30, 20]),
    ],
)
def test_coco_rotations_and_polygons_give_the_upright_box(fields, box, tmp_path):
    scenes = [(*make_scenes()[0][:4], [(0, [15, 10, 25, 30])])]
    path = write_coco(tmp_path, scenes, lambda d: d["annotations"][0].update(fields))
    np.testing.assert_allclose(open_for_evaluation(path).images[0].boxes, [box], atol=1e-5)


def test_cvats_rotation_in_voc_gives_the_upright_box(tmp_path):
    write_voc(tmp_path, [(*make_scenes()[0][:4], [(0, [15, 10, 25, 30])])])
    path = tmp_path / "Annotations/image 0.xml"
    turn = "<attribute><name>rotation</name><value>90.0</value></attribute>"
    path.write_text(
        path.read_text().replace("</bndbox>", f"</bndbox><attributes>{turn}</attributes>")
    )
    boxes = open_for_evaluation(tmp_path).images[0].boxes
    np.testing.assert_allclose(boxes, [[10, 15, 30, 25]], atol=1e-5)


@pytest.mark.parametrize(
    ("path", "unread"),
    [
        ("bccd", {"test.csv"}),
        ("blood_pbc", set()),
        ("cards", set()),
        ("coco_val2017", set()),
        ("coco_yolo", set()),
        ("kangaroo", set()),
        ("roboflow_chess", {"original_test_annotations.coco.json"}),
        ("voc2012_100", {"detections", "exports"}),
    ],
)
def test_only_label_files_are_reported_as_unread_in_real_sets(shared, path, unread):
    root = shared / "data/detection" / path
    layout = find_layout(root)
    found = layout.read(next(iter(layout.splits))).problems
    problems = [problem for problem in found if not problem.text.startswith(str(root))]
    assert {Path(item).relative_to(root).parts[0] for p in problems for item in p.items} == unread
    assert len(problems) == bool(unread)


@pytest.mark.parametrize(
    ("path", "images", "boxes", "classes"),
    [
        ("bccd", 364, 4886, 3),
        ("coco_val2017/annotations/instances_val2017.json", 50, 377, 80),
        ("coco_val2017/annotations/instances_minimal_keys.json", 80, 804, 80),
        ("bccd/test.csv", 364, 4886, 3),
        ("coco_yolo", 16, 69, 80),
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


@pytest.mark.parametrize(
    "form", ["coco_format_v1", "coco_format_v2", "cvat_format", "openimages_format", "yolo_format"]
)
def test_each_real_export_has_the_boxes_of_the_original(shared, form):
    def boxes(dataset):
        names = list(dataset.classes.values())
        return sorted(
            (image.file_name, names[index], *box.round().tolist(), *box.tolist())
            for image in dataset.images
            for index, box in zip(image.classes, image.boxes, strict=True)
        )

    root = shared / "data/detection/voc2012_100"
    original, exported = (boxes(open_for_evaluation(p)) for p in (root, root / "exports" / form))
    assert [row[:2] for row in exported] == [row[:2] for row in original]
    np.testing.assert_allclose([r[6:] for r in exported], [r[6:] for r in original], atol=0.01)


def test_the_real_record_without_images_says_so(shared):
    with pytest.raises(UserError, match="holds no image"):
        open_for_evaluation(shared / "data/detection/voc2012_100/exports/tfrecord_format")

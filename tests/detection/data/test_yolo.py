import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_advrobust.detection.data.datasets import open_for_evaluation, open_for_training
from keras_advrobust.errors import UserError
from tests.detection.data.writers import (
    NAMES,
    assert_holds,
    make_scenes,
    write_images,
    write_names,
    write_yolo,
    write_yolo_labels,
)

# The splits reuse file names, so reading the wrong folder gives the wrong boxes.
SCENES = {"train": make_scenes(0, [3, 0, 4]), "val": make_scenes(1, [3, 1])}
NAMES_LINE = f"names: {json.dumps(list(NAMES.values()))}\n"


def write_set(root, images, labels, files):
    """`{}` in the folders stands for the split, and a file with no text gets the class names."""
    for split, scenes in SCENES.items():
        write_images(root / images.format(split), scenes)
        write_yolo_labels(root / labels.format(split), scenes)
    for name, text in files.items():
        if text is None:
            write_names(root / name)
        else:
            (root / name).write_text(text, "utf-8", newline="")
    return root


def lists(folder):
    return {
        f"{split}.txt": "".join(f"{folder.format(split)}{scene[0]}\r\n" for scene in scenes)
        for split, scenes in SCENES.items()
    }


def assert_both_splits(data):
    for dataset, scenes in zip(open_for_training(data), SCENES.values(), strict=True):
        assert_holds(dataset, scenes)


NESTED = "images/{}", "labels/{}"
LAYOUTS = {
    "ultralytics": (
        *NESTED,
        {
            "data.yaml": "path: ../datasets/x\ntrain: images/train\nval: images/val\ntest:\n"
            + NAMES_LINE
        },
    ),
    "roboflow": (
        "{}/images",
        "{}/labels",
        {
            "data.yaml": "train: ../train/images\nval: ../val/images\ntest: ../test/images\n"
            f"nc: 3\n{NAMES_LINE}"
        },
    ),
    "roboflow darknet": ("{}", "{}", {"train/_darknet.labels": None, "val/_darknet.labels": None}),
    "cvat darknet": (
        "obj_{}_data",
        "obj_{}_data",
        {
            "obj.data": "classes = 3\ntrain = data/train.txt\nvalid = data/val.txt\n"
            "names = data/obj.names\n",
            "obj.names": None,
            **lists("data/obj_{}_data/"),
        },
    ),
    "cvat ultralytics": (
        *NESTED,
        {
            "data.yaml": f"path: .\nTrain: train.txt\nValidation: val.txt\n{NAMES_LINE}",
            **lists("data/images/{}/"),
        },
    ),
    "lists from windows": (
        *NESTED,
        {
            "set.yml": f"train: [train.txt]\nval: val.txt\n{NAMES_LINE}",
            **lists("D:\\a\\Images\\{}\\"),
        },
    ),
    "split folders": (
        "{}/images",
        "{}/labels",
        {"data.yaml": f"path: .\ntrain: train\nval: val\n{NAMES_LINE}"},
    ),
    "images in the config": (
        *NESTED,
        {
            "data.yaml": NAMES_LINE
            + "".join(f"{s}: {[f'images/{s}/{i[0]}' for i in SCENES[s]]}\n" for s in SCENES)
        },
    ),
    "foreign path to the images": (
        *NESTED,
        {"data.yaml": f"path: C:\\Users\\a\\set\\images\ntrain: train\nval: val\n{NAMES_LINE}"},
    ),
    "foreign path to a subfolder": (
        "pets/images/{}",
        "pets/labels/{}",
        {"data.yaml": f"path: /nowhere/pets\ntrain: images/train\nval: images/val\n{NAMES_LINE}"},
    ),
    "labels in subfolders": ("images/{}/a", "labels/{}/a", {"classes.txt": None}),
    "no config": (*NESTED, {"classes.txt": None}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tools_folders(layout, tmp_path):
    assert_both_splits(write_set(tmp_path, *LAYOUTS[layout]))


@settings(max_examples=10)
@given(
    top=st.sampled_from(["", "\ufeff", "# My data\n\n---\n"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    case=st.sampled_from([str, str.upper, str.title]),
    folder=st.sampled_from(
        ["images/", "./images/", "images\\", "C:\\data\\images\\", "/x/Images/"]
    ),
    mark=st.sampled_from(".,"),
)
def test_files_saved_in_any_way_give_the_same_set(top, newline, case, folder, mark):
    names = "".join(f"\n  {index}: {name}" for index, name in enumerate(NAMES.values()))
    text = (
        f"{top}{case('train')}: {folder}train\n{case('val')}: {folder}val\n{case('names')}:{names}"
    )
    with tempfile.TemporaryDirectory() as scratch:
        root = write_set(Path(scratch), *NESTED, {"data.yaml": text.replace("\n", newline)})
        for path in root.rglob("*.txt"):
            text = path.read_text().replace(".", mark).replace(" ", " \t")
            path.write_text(f"\ufeff{text}\n\n", "utf-8", newline=newline)
        assert_both_splits(root)


def test_a_copied_set_is_read_and_not_the_original_that_its_path_names(tmp_path):
    text = f"path: {tmp_path / 'a'}\ntrain: images/train\nval: images/val\n{NAMES_LINE}"
    for name in "ab":
        write_set(tmp_path / name, *NESTED, {"data.yaml": text})
    dataset = open_for_evaluation(tmp_path / "b")
    assert Path(dataset.images[0].name).is_relative_to(tmp_path / "b")
    assert "the set beside the file is read" in dataset.problems[0].text


def test_a_foreign_path_may_have_a_splits_name_further_up(tmp_path):
    write_yolo(tmp_path, SCENES["train"])
    (tmp_path / "data.yaml").write_text(f"train: /home/dev/pets/images\n{NAMES_LINE}")
    assert_holds(open_for_evaluation(tmp_path), SCENES["train"])


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_split_with_nothing_to_score_counts_as_absent(split, tmp_path):
    write_yolo(tmp_path / "train", SCENES["train"])
    write_images(tmp_path / split / "images", SCENES["val"] if split == "test" else [])
    (tmp_path / split / "labels").mkdir()
    (tmp_path / "data.yaml").write_text(
        f"train: train/images\n{split}: {split}/images\n{NAMES_LINE}"
    )
    dataset = open_for_evaluation(tmp_path)
    assert_holds(dataset, SCENES["train"])
    assert f"The {split} split has no labels" in dataset.problems[0].text


def test_each_folders_own_list_names_its_classes(tmp_path):
    write_set(tmp_path, *NESTED, {"labels/train/classes.txt": None})
    for folder in "val", "extra":
        scenes = [(f"{folder}.jpg", *SCENES["val"][1][1:])]
        write_images(tmp_path / "images" / folder, scenes)
        write_yolo_labels(tmp_path / "labels" / folder, scenes)
        (tmp_path / "labels" / folder / "classes.txt").write_text("wasp\nant\nbee")
    training, validation = (open_for_evaluation(tmp_path, split) for split in SCENES)
    assert training.class_counts() == {"wasp": 1, "ant": 3, "bee": 2, "café moth": 2}
    assert validation.class_counts() == {"wasp": 3, "ant": 1, "bee": 1}


@pytest.mark.parametrize("extra", ["0.91", "3", "0.91 1"])
def test_a_confidence_or_track_id_is_ignored_with_a_warning(extra, tmp_path):
    for path in write_yolo(tmp_path, SCENES["train"]).glob("labels/*"):
        path.write_text(path.read_text().replace("\n", f" {extra}\n"))
    dataset = open_for_evaluation(tmp_path)
    assert_holds(dataset, SCENES["train"])
    assert "confidence or track id" in dataset.problems[0].text


@pytest.mark.parametrize("has_images", [True, False])
@pytest.mark.parametrize(
    "rename",
    [
        lambda stem: stem.replace(" ", "%20"),
        lambda stem: f"0f3a9ca1__{stem}",
        lambda stem: f"0f3a9ca1-{stem.replace(' ', '_')}",
        lambda stem: f"{stem}.jpg",
    ],
)
def test_label_files_that_a_tool_renamed_find_their_images(rename, has_images, tmp_path):
    data = write_yolo(tmp_path / "export", SCENES["train"])
    for path in list(data.glob("labels/*")):
        path.rename(path.with_name(f"{rename(path.stem)}.txt"))
    images = None if has_images else (data / "images").rename(tmp_path / "photos")
    assert_holds(open_for_evaluation(data, images=images), SCENES["train"])


@pytest.mark.parametrize("labels", ["labels", "images", ""])
def test_a_photo_may_be_named_like_a_split_or_a_list_of_classes(labels, tmp_path):
    names = "train.jpg", "val.jpg", "test.jpg", "license.jpg"
    scenes = [(name, *scene[1:]) for name, scene in zip(names, make_scenes(), strict=True)]
    write_images(tmp_path / ("images" if labels else ""), scenes)
    write_yolo_labels(tmp_path / labels, scenes)
    write_names(tmp_path / "classes.txt")
    assert_holds(open_for_evaluation(tmp_path), scenes)


def test_label_files_alone_take_their_images_from_another_folder(tmp_path):
    write_yolo_labels(tmp_path / "export", SCENES["train"])
    write_names(tmp_path / "export/labels.txt")
    write_images(tmp_path / "photos", SCENES["train"])
    dataset = open_for_evaluation(tmp_path / "export", images=tmp_path / "photos")
    assert_holds(dataset, SCENES["train"])


def test_yaml_is_only_text(tmp_path):
    code = f"download: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']"
    write_set(
        tmp_path, *NESTED, {"data.yaml": f"train: images/train\nnames: [no, 007, null]\n{code}"}
    )
    assert open_for_evaluation(tmp_path).classes == {0: "no", 1: "007", 2: "null"}
    assert not (tmp_path / "ran").exists()


def test_the_training_images_are_not_taken_for_validation(tmp_path):
    write_set(
        tmp_path, *NESTED, {"data.yaml": f"train: images/train\nval: images/train\n{NAMES_LINE}"}
    )
    write_yolo_labels(tmp_path / "labels/train", make_scenes(0, [3, 3, 3]))
    assert [len(part) for part in open_for_training(tmp_path)] == [2, 1]


def test_images_without_labels_and_labels_without_images_are_reported(tmp_path):
    write_yolo(tmp_path, make_scenes())
    (tmp_path / "labels/image 0.txt").rename(tmp_path / "labels/gone.txt")
    dataset = open_for_evaluation(tmp_path)
    assert (len(dataset), len(dataset.images[0].boxes)) == (4, 0)
    assert [Path(each.items[0]).name for each in dataset.problems] == ["image 0.jpg", "gone.txt"]


def test_an_export_without_images_takes_only_its_own_from_another_folder(tmp_path):
    scenes = make_scenes()
    shutil.rmtree(write_yolo(tmp_path / "export", scenes[:3]) / "images")
    write_images(tmp_path / "photos", scenes)
    assert_holds(open_for_evaluation(tmp_path / "export", images=tmp_path / "photos"), scenes[:3])


@pytest.mark.parametrize(
    ("line", "setting"),
    [("0 0.2 0.1 0.6 0.3 0.4 0.5", ""), ("0 0.4 0.3 0.4 0.4 0.9 0.9 2", "kpt_shape: [1, 3]")],
)
def test_polygons_and_poses_give_their_boxes(line, setting, tmp_path):
    write_images(tmp_path / "images", make_scenes(counts=[0]))
    (tmp_path / "images/image 0.txt").write_text(line)
    (tmp_path / "data.yaml").write_text(f"train: images\nnames: [ant]\n{setting}")
    (image,) = open_for_evaluation(tmp_path).images
    np.testing.assert_allclose(image.boxes / (image.size * 2), [[0.1, 0.2, 0.5, 0.6]], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels/image 0.txt", "\n3 .5 .5 .1 .1", r"0\.txt, line 2: class 3 .* numbered from 0"),
        ("labels/image 0.txt", "0 20 20 10 10", "in pixels"),
        ("labels/image 0.txt", "0 .9 .5 .5 .1 .1", "it has 6 numbers"),
        ("labels/image 0.txt", "ant .5 .5 .1 .1", "'ant' is not a number"),
        ("data.yaml", "train: images\nnc: 2\nnames: [a, b, c]", "2 classes, but 3 are named"),
        ("data.yaml", "train: gone\nnames: [a]", "gone for train"),
        ("data.yaml", 'train: "C:\\x"\nnames: [a]', "not valid YAML.*single quotes"),
        ("data.yaml", "a: &a [x, x]\nb: &b [*a, *a]\nnames: [*b, *b]", "names must be a list"),
    ],
)
def test_mistakes_are_reported(name, text, message, tmp_path):
    (write_yolo(tmp_path, make_scenes()) / name).write_text(text)
    with pytest.raises(UserError, match=message):
        open_for_evaluation(tmp_path)


def test_a_label_file_may_start_like_a_licence_or_a_readme(tmp_path):
    names = "license_plate_1.jpg", "licensed_car2.jpg", "readmeter.jpg", "car.jpg"
    scenes = [(name, *scene[1:]) for name, scene in zip(names, make_scenes(), strict=True)]
    write_yolo(tmp_path, scenes)
    for note in "LICENSE.txt", "README.roboflow.txt":
        (tmp_path / "labels" / note).write_text("Not a label.")
    dataset = open_for_evaluation(tmp_path)
    assert_holds(dataset, scenes)
    assert not dataset.problems

"""Every label file is read or reported, and no file is taken for another."""

import json
import logging
import shutil
from pathlib import Path

import pytest

from keras_advrobust.detection.data import layouts
from keras_advrobust.detection.data.datasets import open_for_evaluation, open_for_training
from keras_advrobust.detection.data.formats.base import (
    Label,
    RawImage,
    SplitLabels,
    assign_class_ids,
)
from keras_advrobust.detection.data.image_search import resolve_image_paths
from keras_advrobust.detection.data.inspection import inspect_dataset
from keras_advrobust.detection.data.label_checks import dataset_from_files
from keras_advrobust.detection.data.label_files import peek_text
from keras_advrobust.detection.data.layouts import find_layout
from keras_advrobust.errors import UserError
from keras_advrobust.io.folders import files_in
from keras_advrobust.io.split_names import guess_split
from keras_advrobust.utils.terminal import log
from tests.detection.data.writers import (
    NAMES,
    assert_holds,
    make_scenes,
    write_coco,
    write_cvat,
    write_images,
    write_records,
    write_table,
    write_voc,
    write_yolo,
)
from tests.io.locks import lock

SCENES = make_scenes(counts=[3] * 6)
WRITERS = write_coco, write_voc, write_yolo, write_cvat, write_table


def read(data, images=None):
    layout = find_layout(data, images)
    return {split: layout.read(split) for split in layout.splits}


def sizes(data):
    return {split: len(dataset) for split, dataset in read(data).items()}


def named(data):
    """Every file that a problem names."""
    return sorted(i for each in read(data).values() for p in each.problems for i in p.items)


def write_lists(folder, **splits):
    folder.mkdir(parents=True, exist_ok=True)
    for name, numbers in splits.items():
        (folder / f"{name}.txt").write_text("".join(f"image {number}\n" for number in numbers))


@pytest.mark.parametrize("write", [*WRITERS, write_records])
def test_label_files_of_any_format_name_and_depth_are_reported_once(write, tmp_path):
    write(tmp_path / "train", SCENES[:4])
    write(tmp_path / "val", SCENES[4:])
    labels = {
        "a/b/c/more.json": '{"images": [{"id": 1}], "annotations": []}',
        "a/labelme.JSON": '{"shapes": [], "imagePath": "a.jpg"}',
        "a/b/1.xml.bak": "<annotation><object/></annotation>",
        "a/train.txt": "0 0.5 0.5 0.2 0.2",
        "a/boxes": "a.jpg 1,2,30,40,0",
        "a/kitti.txt": "Car 0.0 0 -1.5 587.0 173.3 614.1 200.1",
        "a/b/table.tsv": "file\tx1\ty1\tx2\ty2\n",
        "test.txt": "image 5",
        "a/failed.csv": "",
    }
    others = {
        "README.txt": "6 images, with bounding boxes, in 3 classes.",
        "a/results.csv": "epoch,loss,a,b,c\n1,2,3,4,5",
        "a/notes.json": '{"categories": [], "info": {}}',
        "a/empty.txt": "",
    }
    for name, text in (labels | others).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert named(tmp_path) == sorted(str(tmp_path / name) for name in labels)


def test_files_beside_the_chosen_ones_are_reported(tmp_path):
    coco, voc, yolo, records = (tmp_path / name for name in "abcd")
    for name, scenes in ("train", SCENES[:4]), ("val", SCENES[4:]), ("default", SCENES):
        write_coco(coco, scenes, name=f"instances_{name}.json")
    assert sizes(coco) == {"train": 4, "val": 2}
    assert named(coco) == [str(coco / "instances_default.json")]

    write_lists(write_voc(voc, SCENES) / "ImageSets/Main", train=[0, 1, 2], val=[3, 4])
    assert named(voc) == [str(voc / "Annotations/image 5.xml")]

    text = "".join(f"images/{scene[0]}\n" for scene in SCENES[1:])
    (write_yolo(yolo, SCENES) / "train.txt").write_text(text)
    (yolo / "data.yaml").write_text("train: train.txt\nnames: [a, b, c]")
    assert named(yolo) == named(yolo / "data.yaml") == [str(yolo / "labels/image 0.txt")]

    (write_records(records, SCENES) / "set-1.tfrecord").rename(records / "train.tfrecord")
    assert named(records) == named(records / "*.tfrecord") == [str(records / "set-0.tfrecord")]


def test_labels_in_no_known_format_are_reported_in_the_refusal(tmp_path):
    write_images(tmp_path, SCENES)
    (tmp_path / "image 0.json").write_text('{"shapes": []}')
    with pytest.raises(UserError, match=r"Found no labels.*image 0\.json"):
        find_layout(tmp_path)


@pytest.mark.parametrize("form", ["coco", "xml", "voc"])
def test_cvats_default_subset_joins_the_training_split(form, tmp_path):
    subsets = {"Train": SCENES[:1], "default": SCENES[1:4], "Validation": SCENES[4:]}

    def renumber(document):
        for entry in document["categories"]:
            entry["id"] = 7 - entry["id"]
        for entry in document["annotations"]:
            entry["category_id"] = 7 - entry["category_id"]

    data, elements = tmp_path / "set", ""
    for subset, scenes in subsets.items():
        if form == "coco":
            edit = renumber if subset == "default" else len
            (data / "annotations").mkdir(parents=True, exist_ok=True)
            path = write_coco(data / "images" / subset, scenes, edit)
            path.rename(data / f"annotations/instances_{subset}.json")
        elif form == "xml":
            write_images(data / "images" / subset, scenes)
            text = (write_cvat(tmp_path / subset, scenes) / "annotations.xml").read_text("utf-8")
            elements += text[13:-14].replace("<image ", f'<image subset="{subset}" ')
            (data / "annotations.xml").write_text(f"<annotations>{elements}</annotations>", "utf-8")
    if form == "voc":
        lists = write_voc(data, SCENES) / "ImageSets/Main"
        write_lists(lists, Train=[0], default=[1, 2, 3], Validation=[4, 5])
    splits = read(data)
    assert_holds(splits["train"], SCENES[:4])
    assert_holds(splits["val"], SCENES[4:])
    assert named(data) == []


@pytest.mark.parametrize(("place", "end"), [("ImageSets/Main", "2007"), ("", "")])
def test_voc_lists_under_other_names_give_the_splits(place, end, tmp_path):
    lists = write_voc(tmp_path, SCENES) / place
    write_lists(lists, **{f"train{end}": range(4), f"test{end}": [4, 5]})
    (lists / "ant_val.txt").write_text("image 0 -1\nimage 1  1\n")
    assert sizes(tmp_path) == {"train": 4, "test": 2}


def test_voc_files_in_subfolders_may_share_their_names(tmp_path):
    days = {"monday": SCENES[:2], "tuesday": make_scenes(1, [3] * 2)}
    for day, scenes in days.items():
        for folder in write_voc(tmp_path / day, scenes).iterdir():
            shutil.copytree(folder, tmp_path / "set" / folder.name / day)
    (dataset,) = read(tmp_path / "set").values()
    assert [image.size for image in dataset.images] == [s[2:4] for d in days.values() for s in d]
    assert not dataset.problems


@pytest.mark.parametrize("write", [write_voc, write_yolo])
def test_folders_of_images_with_their_labels_make_one_set(write, tmp_path):
    for day, scenes in ("monday", SCENES[:2]), ("tuesday", SCENES[2:]):
        (tmp_path / "set" / day).mkdir(parents=True)
        for path in list(write(tmp_path / day, scenes).rglob("*.*")):
            path.rename(tmp_path / "set" / day / path.name)
    assert_holds(open_for_evaluation(tmp_path / "set"), SCENES)
    (tmp_path / "set/monday").rename(tmp_path / "set/TestImages")
    assert sizes(tmp_path / "set") == {"train": 4, "test": 2}


def test_a_set_is_found_at_any_depth_unless_there_are_two(tmp_path):
    write_coco(tmp_path / "a/training_data/train", SCENES[:4])
    write_coco(tmp_path / "a/training_data/valid", SCENES[4:])
    (tmp_path / "docs").mkdir()
    assert sizes(tmp_path) == {"train": 4, "val": 2}
    write_coco(tmp_path / "b", SCENES)
    with pytest.raises(UserError, match="Several folders could be meant"):
        find_layout(tmp_path)


@pytest.mark.parametrize("write", [write_coco, write_table])
def test_an_empty_validation_file_counts_as_absent(write, tmp_path):
    write(tmp_path / "train", SCENES)
    write(tmp_path / "valid", [])
    assert sizes(tmp_path) == {"train": 6}


def test_training_says_which_format_and_splits_it_chose(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    lists = write_voc(tmp_path, SCENES) / "ImageSets/Main"
    write_lists(lists, train=range(4), val=[4, 5])
    with caplog.at_level(logging.INFO, log.name):
        open_for_training(tmp_path)
    assert f"Pascal VOC: train from {lists}/train.txt; val from {lists}/val.txt" in caplog.text


@pytest.mark.parametrize(
    ("folder", "masks"), [("masks", [1]), ("masks", range(6)), ("b", [1]), ("b", range(6))]
)
@pytest.mark.parametrize("write", WRITERS)
def test_a_mask_never_replaces_a_missing_image(write, folder, masks, tmp_path):
    data = write(tmp_path, SCENES)
    photo = next(tmp_path.rglob("image 1.jpg"))
    write_images(photo.parent / folder, [SCENES[number] for number in masks])
    photo.unlink()
    dataset = read(data)["all"]
    labelled = [image for image in dataset.images if len(image.boxes)]
    assert [Path(image.name).parent for image in labelled] == [photo.parent] * 5
    assert any("image 1." in item for problem in dataset.problems for item in problem.items)


def test_a_mask_beside_the_images_does_not_replace_one_either(tmp_path):
    data = write_coco(tmp_path, SCENES)
    write_images(tmp_path, [(name.replace("jpg", "png"), *rest) for name, *rest in SCENES])
    (tmp_path / "image 1.jpg").unlink()
    assert_holds(read(data)["all"], SCENES[:1] + SCENES[2:])


def test_a_copied_xml_file_does_not_take_the_image_of_its_original(tmp_path):
    folder = write_voc(tmp_path, SCENES) / "Annotations"
    shutil.copy(folder / "image 0.xml", folder / "gone.xml")
    assert len(read(tmp_path)["all"]) == 6
    assert named(tmp_path) == [str(tmp_path / "JPEGImages/gone.jpg")]


def test_label_studios_paths_find_the_original_photos(tmp_path):
    starts = "/data/upload/1/0f3a9ca1-", "/data/local-files/?d="

    def edit(document):
        for number, image in enumerate(document["images"]):
            image["file_name"] = starts[number % 2] + image["file_name"].replace(" ", "%20")

    assert_holds(open_for_evaluation(write_coco(tmp_path, SCENES, edit)), SCENES)


@pytest.mark.parametrize("name", ["ImageSets", "ImageSets/Main", "Annotations", "Annotations/more"])
@pytest.mark.parametrize("data", ["", "Annotations"])
def test_an_unreadable_folder_of_lists_or_labels_stops(name, data, tmp_path, monkeypatch):
    write_lists(write_voc(tmp_path, SCENES) / "ImageSets/Main", train=range(4), test=[4, 5])
    lock(monkeypatch, tmp_path / name)
    with pytest.raises(UserError, match=f"{name} cannot be read"):
        find_layout(tmp_path / data)


@pytest.mark.parametrize("name", ["test", "test/labels", "train/labels/more"])
def test_an_unreadable_folder_of_a_split_stops(name, tmp_path, monkeypatch):
    for split in "train", "test":
        write_yolo(tmp_path / split, SCENES)
    lock(monkeypatch, tmp_path / name)
    with pytest.raises(UserError, match=f"{name} cannot be read"):
        find_layout(tmp_path)


def test_a_link_to_lists_that_are_gone_stops(tmp_path):
    (write_voc(tmp_path, SCENES) / "ImageSets").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match="ImageSets leads nowhere"):
        find_layout(tmp_path)


@pytest.mark.parametrize("write", WRITERS)
def test_unrelated_folders_and_links_are_only_named(write, tmp_path, monkeypatch):
    data = tmp_path / "home/set"
    write(data, SCENES)
    (data / "loop").symlink_to("loop")
    (data / "up").symlink_to(data)
    lock(monkeypatch, data / "lost+found", data / "runs/detect/train", data.parent)
    inspection = inspect_dataset(data)
    assert_holds(inspection.splits["all"], SCENES)
    texts = [problem.text for problem in inspection.problems]
    assert [sum(n in text for text in texts) for n in ("lost+", "detect/", "loop")] == [1, 1, 1]


def test_our_own_output_is_neither_read_nor_named(tmp_path):
    write_coco(tmp_path, SCENES)
    document = {"images": [{"file_name": "a.jpg", "boxes": []}], "categories": list(NAMES)}
    (tmp_path / "predictions.json").write_text(json.dumps(document))
    (tmp_path / ".keras-advrobust-output").write_text("predictions.json\n")
    assert (sizes(tmp_path), named(tmp_path)) == ({"all": 6}, [])


@pytest.mark.parametrize("per_image", [False, True])
def test_a_new_format_needs_only_an_entry_in_the_table(per_image, tmp_path, monkeypatch):
    """Its files are JSON, as COCO's are, and hold {"toy": {image: [[class, box], ...]}}."""

    def find_splits(path, image_folder):
        files = files_in(path, ".json") if per_image else [path]
        split = guess_split(path.name)

        def read_split():
            images = [
                RawImage(name, (0, 0), [Label(box, label) for label, box in objects])
                for file in files
                for name, objects in json.loads(file.read_text())["toy"].items()
            ]
            problems = resolve_image_paths(images, path, image_folder, split)
            return dataset_from_files(str(path), assign_class_ids(images), images, problems)

        return {split: SplitLabels("Toy", str(path), read_split, lambda: files)}

    def matches(path):
        return '"toy"' in peek_text(path)

    toy = layouts.LabelFormat("Toy", (".json",), matches, find_splits, per_image)
    monkeypatch.setattr(layouts, "FORMATS", (toy, *layouts.FORMATS))
    splits = {"train": SCENES[:4], "val": SCENES[4:]}
    for split, scenes in splits.items():
        write_images(tmp_path / split, scenes)
        for number, part in enumerate([[x] for x in scenes] if per_image else [scenes]):
            boxes = {x[0]: [(NAMES[key], box) for key, box in x[4]] for x in part}
            (tmp_path / split / f"{number}.json").write_text(json.dumps({"toy": boxes}))
    for dataset, scenes in zip(open_for_training(tmp_path), splits.values(), strict=True):
        assert_holds(dataset, scenes)
        assert not dataset.problems

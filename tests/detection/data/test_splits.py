import shutil
from pathlib import Path

import pytest

from keras_advrobust.detection.data.datasets import open_for_evaluation, open_for_training
from keras_advrobust.detection.data.inspection import inspect_dataset
from keras_advrobust.errors import UserError
from tests.detection.data.writers import (
    WRITERS,
    assert_holds,
    make_scenes,
    write_coco,
    write_images,
    write_records,
    write_voc,
    write_yolo,
)


def names(dataset):
    return [Path(image.name).name for image in dataset.images]


@pytest.mark.parametrize("write", WRITERS)
def test_split_folders_are_found_and_test_is_never_used_for_validation(write, tmp_path):
    for folder, count in ("train", 7), ("valid", 3), ("test", 2):
        write(tmp_path / folder, make_scenes(counts=[3] * count))
    assert [len(part) for part in open_for_training(tmp_path)] == [7, 3]
    assert len(open_for_evaluation(tmp_path)) == 2
    shutil.rmtree(tmp_path / "valid")
    assert [len(part) for part in open_for_training(tmp_path)] == [6, 1]


@pytest.mark.parametrize("write", [write_voc, write_records])
def test_all_joins_the_splits_and_matches_their_classes_by_name(write, tmp_path):
    scenes = make_scenes(counts=[3, 1, 3, 2, 3])
    scenes[2:4] = [(*scene[:4], scene[4][1:]) for scene in scenes[2:4]]  # VOC's bee becomes 1
    write(tmp_path / "train", scenes[:2])
    write_voc(tmp_path / "val", scenes[2:4])
    write(tmp_path / "test", scenes[4:])
    dataset = open_for_evaluation(tmp_path, "all")
    assert_holds(dataset, scenes)
    for indices in range(5), [1, 4]:
        streamed = list(dataset.subset(indices, "").source.read().as_numpy_iterator())
        assert streamed == list(enumerate(scenes[index][1] for index in indices))
    assert list(inspect_dataset(tmp_path, "all").splits) == ["train", "val", "test"]


def test_voc_image_sets_as_windows_saves_them(tmp_path):
    write_voc(tmp_path, make_scenes())
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    (tmp_path / "ImageSets/Main/train.txt").write_bytes(b"\xef\xbb\xbfimage 2\r\n\r\nimage 1 \r\n")
    (tmp_path / "ImageSets/Main/val.txt").write_text("JPEGImages\\image 0.jpg\n")
    training, validation = open_for_training(tmp_path)
    assert (names(training), names(validation)) == (["image 2.jpg", "image 1.jpg"], ["image 0.jpg"])
    with pytest.raises(UserError, match="no split 'test', only: train, val"):
        open_for_evaluation(tmp_path, "test")


@pytest.mark.parametrize("write", [write_voc, write_records])
def test_held_out_part_is_stable_and_is_what_its_model_is_scored_on(write, tmp_path):
    scenes = make_scenes(counts=[3] * 12)
    training, validation = open_for_training(write(tmp_path / "a", scenes))
    assert (len(training), len(validation)) == (10, 2)
    assert not set(names(training)) & set(names(validation))
    encoded = {scene[0]: scene[1] for scene in scenes}
    for index, data in validation.source.read():
        assert data == encoded[names(validation)[index].split(" in ")[0]]
    moved = write(tmp_path / "b", scenes)
    assert names(open_for_evaluation(moved, "val")) == names(validation)
    trained_on = {image.key for image in training.images}
    grown = write(tmp_path / "c", make_scenes(counts=[3] * 13))
    unseen = names(open_for_evaluation(grown, trained_on=trained_on))
    assert len(unseen) == 3
    assert set(names(validation)) < set(unseen)
    assert len(open_for_evaluation(grown, "all", trained_on=trained_on)) == 13


def test_a_file_that_names_no_split_is_for_training_beside_one_that_does(tmp_path):
    scenes = make_scenes(counts=[3] * 9)
    write_coco(tmp_path, scenes[:7], name="instances_default.json")
    test_file = write_coco(tmp_path, scenes[7:], name="instances_Test.json")
    assert [len(part) for part in open_for_training(tmp_path)] == [6, 1]
    assert len(open_for_evaluation(test_file, "test")) == 2


@pytest.mark.parametrize("inner", ["", "obj"])
@pytest.mark.parametrize("write", [write_coco, write_voc, write_yolo])
def test_a_set_beside_its_test_folder_is_for_training(write, inner, tmp_path):
    write(tmp_path / inner, make_scenes(0, [3] * 7))
    write(tmp_path / "test", make_scenes(1, [3] * 3))
    assert [len(part) for part in open_for_training(tmp_path)] == [6, 1]
    assert len(open_for_evaluation(tmp_path)) == 3


def test_labels_get_their_own_splits_images_when_the_names_repeat(tmp_path):
    (tmp_path / "annotations").mkdir()
    for split in "train", "val":
        labels = write_coco(tmp_path / split, make_scenes())
        labels.rename(tmp_path / f"annotations/coco_{split}.json")
    folders = [Path(part.images[0].name).parent.name for part in open_for_training(tmp_path)]
    assert folders == ["train", "val"]


def test_voc_takes_the_photo_not_its_mask(tmp_path):
    scenes = make_scenes()
    photos = write_voc(tmp_path, scenes) / "JPEGImages"
    write_images(photos / "masks", scenes)
    shutil.copy(photos / "image 0.jpg", photos / "image 0.png")
    assert open_for_evaluation(tmp_path).images[0].name == str(photos / "image 0.jpg")


def test_classes_are_matched_by_name_not_by_id(tmp_path):
    dataset = open_for_evaluation(write_coco(tmp_path, make_scenes(counts=[3])))
    matched = dataset.with_classes({0: "BEE", 1: "wasp", 2: "ant"})
    assert matched.images[0].classes.tolist() == [2, 0]
    with pytest.raises(UserError, match="matched by name"):
        dataset.with_classes({0: "cat", 3: "dog"})
    assert dataset.with_classes({3: "3", 7: "7"}).images[0].classes.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("images", "labels", "data"),
    [
        ("", "", ""),
        ("photos", "xml", ""),
        ("photos", "xml", "xml"),
        ("", "labels", ""),
        ("images", "annotations/xmls", ""),
        ("images/train", "images/train", ""),
        ("images/train", "annotations/train", ""),
        ("VOC2007/JPEGImages", "VOC2007/Annotations", ""),
    ],
)
def test_labelimgs_xml_is_found_beside_the_images_or_apart(images, labels, data, tmp_path):
    scenes, root = make_scenes(), tmp_path / "a/b/set"
    written = write_voc(tmp_path / "written", scenes)
    write_images(root / images, scenes)
    shutil.copytree(written / "Annotations", root / labels, dirs_exist_ok=True)
    assert_holds(open_for_evaluation(root / data), scenes)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_export_is_read_from_its_archive(kind, tmp_path):
    write_voc(tmp_path / "packed/export", make_scenes())
    archive = shutil.make_archive(tmp_path / "export", kind, tmp_path / "packed")
    assert_holds(open_for_evaluation(Path(archive)), make_scenes())


@pytest.mark.parametrize("is_copy", [True, False])
def test_copies_and_augmented_versions_are_held_out_together(is_copy, tmp_path):
    photos = make_scenes(counts=[3] * 7)
    versions = photos if is_copy else make_scenes(1, [3] * 7)
    scenes = [
        (f"{number}{'-' if is_copy else '.rf.'}{letter}.jpg", *scene[1:])
        for letter, part in [("a", photos), ("b", versions)]
        for number, scene in enumerate(part)
    ]
    _, validation = open_for_training(write_coco(tmp_path, scenes))
    first, second = names(validation)
    assert first[0] == second[0]


def test_images_in_several_subfolders_are_found_by_their_names(tmp_path):
    scenes = make_scenes()
    shutil.rmtree(write_voc(tmp_path, scenes) / "JPEGImages")
    write_images(tmp_path / "JPEGImages/monday", scenes[:1])
    write_images(tmp_path / "JPEGImages/tuesday", scenes[1:])
    assert_holds(open_for_evaluation(tmp_path), scenes)

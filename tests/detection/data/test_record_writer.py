import uuid

import pytest
import tensorflow as tf

from keras_advrobust.detection.data.datasets import open_for_evaluation, open_for_training
from keras_advrobust.detection.data.formats import tfrecord
from keras_advrobust.detection.data.inspection import inspect_dataset
from keras_advrobust.errors import UserError
from keras_advrobust.utils.files import any_path
from tests.detection.data.writers import assert_holds, make_scenes, write_voc

# VOC numbers each split's classes by itself, so the bee is 2 in one and 1 in the other.
SCENES = {
    "train": make_scenes(0, [3, 0, 130, 1, 2]),
    "val": [(*scene[:4], scene[4][1:]) for scene in make_scenes(1, [3, 2])],
}


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    return any_path(tmp_path / "a[1]" if request.param == "disk" else f"ram://{uuid.uuid4()}/a")


@pytest.fixture
def splits(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord, "_IMAGES_PER_SHARD", 2)
    for split, scenes in SCENES.items():
        write_voc(tmp_path / "voc" / split, scenes)
    return inspect_dataset(tmp_path / "voc").splits


def test_records_give_back_the_set_with_its_bytes_and_keys(splits, folder):
    assert len(tfrecord.write_records(splits, folder)) == 4
    for dataset, split in zip(open_for_training(folder), SCENES, strict=True):
        assert_holds(dataset, SCENES[split])
        assert {i.key for i in dataset.images} == {i.key for i in splits[split].images}
        stored = {dataset.images[i].file_name: data for i, data in dataset.source.read()}
        assert stored == {scene[0]: scene[1] for scene in SCENES[split]}
    with pytest.raises(UserError, match="already holds TFRecords"):
        tfrecord.write_records(splits, folder)


def test_a_failure_leaves_no_shard(splits, folder, tmp_path):
    (tmp_path / "voc/val/JPEGImages/image 1.jpg").unlink()
    with pytest.raises(OSError, match=r"image 1\.jpg"):
        tfrecord.write_records(splits, folder)
    assert not list(folder.glob("*"))


def test_a_missing_shard_is_refused_unless_a_pattern_picks_the_rest(splits):
    folder = any_path(f"ram://{uuid.uuid4()}/a")
    tf.io.gfile.remove(str(tfrecord.write_records(splits, folder)[1]))
    with pytest.raises(UserError, match="1 shards are missing"):
        open_for_training(folder)
    assert len(open_for_evaluation(folder / "train-*")) == 3


def test_other_formats_in_a_bucket_are_explained():
    labels = any_path(f"ram://{uuid.uuid4()}/a/labels.json")
    labels.parent.mkdir()
    tf.io.write_file(str(labels), "{}")
    for data in labels, labels.parent:
        with pytest.raises(UserError, match="only they can be read from a bucket"):
            open_for_training(data)

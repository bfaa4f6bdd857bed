import hashlib
import json

import keras
import numpy as np
import pytest

from keras_advrobust.classification.data.datasets import load_evaluation_data, load_training_data
from keras_advrobust.classification.data.inspection import inspect_dataset
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.errors import UserError
from tests.classification.data import writers

SMALL = Preprocessing(8)


def write_images(root, folders, count=1):
    for seed, folder in enumerate(folders):
        for number in range(count):
            writers.write_image(root / folder / f"{number}.png", writers.texture([seed, number]))
    return root


def paths(slices):
    return {sample.path for sample in slices.samples}


def reported(problems, text):
    return any(text in str(problem) for problem in problems)


def summary(data, split=None):
    inspection = inspect_dataset(data, split)
    return inspection.summary() | {"problems": list(map(str, inspection.problems))}


def test_made_splits_keep_patients_whole_and_repeat_in_evaluation(tmp_path):
    write_images(tmp_path, [f"{'ill' if n < 10 else 'well'}/p{n}" for n in range(30)], count=2)
    data = load_training_data(tmp_path, SMALL)
    splits = [data.train, data.val, data.test]
    # The first four bytes of the SHA-256 of a patient's id choose the split.
    hashes = {x: hashlib.sha256(x.encode()).digest()[:4] for each in splits for x in each.patients}
    assert set(data.test.patients) == {x for x in hashes if int.from_bytes(hashes[x]) < 0.2 * 2**32}
    assert sum(len(set(each.patients)) for each in splits) == 30
    assert len(set(data.test.studies)) == len(data.test) / 2
    keras.utils.set_random_seed(5)
    test, _ = load_evaluation_data(tmp_path, Preprocessing(4), ["well", "ILL"], split="test")
    assert paths(test) == paths(data.test)
    np.testing.assert_array_equal(test.labels, 1 - data.test.labels)


@pytest.mark.parametrize("layout", ["{split}/{label}", "{label}/{split}", "{split}/{label}/images"])
def test_validation_comes_out_of_train(tmp_path, layout):
    folders = [layout.format(split=s, label=c) for s in ("Training", "test") for c in "ab"]
    write_images(tmp_path, [*folders, "extra"], count=10)
    data = load_training_data(tmp_path, SMALL)
    assert (len(data.train) + len(data.val), len(data.test)) == (20, 20)
    assert set(data.val.labels) == {0, 1}
    assert all("Training" in path.parts for path in paths(data.val))
    assert reported(data.problems, "10 inputs lie outside")
    assert paths(load_evaluation_data(tmp_path, SMALL, "ab")[0]) == paths(data.test)


def test_a_separate_validation_set_leaves_the_test_split_alone(tmp_path):
    write_images(tmp_path, ["main/a", "main/b", "other/A", "other/B"], count=10)
    data = load_training_data(tmp_path / "main", SMALL, val_data=tmp_path / "other")
    assert (len(data.train) + len(data.test), len(data.val)) == (20, 20)
    assert paths(data.test) == paths(load_training_data(tmp_path / "main", SMALL).test)


def test_near_duplicates_stay_together_without_patients(tmp_path):
    for seed in range(20):
        for copy in range(3):
            pixels = writers.texture(seed) // 2 + writers.texture([seed, copy + 1]) // 16
            writers.write_image(tmp_path / "ab"[seed % 2] / f"{seed}-{copy}.png", pixels)
    data = load_training_data(tmp_path, SMALL)
    splits = [data.train, data.val, data.test]
    assert sum(len({path.name.split("-")[0] for path in paths(each)}) for each in splits) == 20
    assert len(data.problems) == 1
    assert reported(data.problems, "Patient ids are missing")


def test_a_leaking_split_is_used_and_reported(tmp_path):
    write_images(tmp_path, ["x"], count=6)
    (tmp_path / "x/copy.png").write_bytes((tmp_path / "x/0.png").read_bytes())
    rows = ["0,a,p0,train", "1,b,p1,train", "2,a,p2,val", "3,b,p1,val", "4,b,p4,test"]
    rows = [f"x/{row.replace(',', '.png,', 1)}" for row in [*rows, "copy,a,p5,test"]]
    (tmp_path / "MetaInfo.csv").write_text("\n".join(["path,label,patient,split", *rows]))
    data = load_training_data(tmp_path, SMALL, rename_classes={"a": "COVID"})
    assert data.class_names == ["b", "COVID"]
    assert len(data.problems) == 2
    assert reported(data.problems, "1 of 2 patients in val are also in train (p1)")
    assert reported(data.problems, "1 of 2 slices in test have a near-duplicate in train")


def test_mosmed_layout_and_merging(tmp_path):
    for number, grade in enumerate([0] * 5 + [3] * 3 + [4] * 2):
        path = tmp_path / f"studies/CT-{grade}/study_{number:04}.nii.gz"
        writers.write_nifti(path, writers.scan(number, (10, 32, 32)))
    writers.write_nifti(tmp_path / "masks/study_0005_mask.nii.gz", writers.scan() > 0)
    report = summary(tmp_path)
    assert json.loads(json.dumps(report)) == report
    assert (report["images"], report["classes"]) == (40, {"CT-0": 20, "CT-3": 12, "CT-4": 8})
    assert reported(report["problems"], "val split has no CT-4")
    data = load_training_data(tmp_path, SMALL, merge_classes=[("CT-3", "CT-4")])
    assert (data.class_names, data.problems) == (["CT-0", "CT-3 + CT-4"], [])
    assert [sample.slice_number for sample in data.test.samples] == [3, 4, 5, 6] * 2
    other_window = data.preprocessing.with_window("mediastinal")
    test, _ = load_evaluation_data(tmp_path, other_window, data.class_names, split="test")
    assert paths(test) == paths(data.test)


@pytest.mark.parametrize(("ids", "patients"), [("xxyz", 3), ("xxxx", 4)])
def test_dicom_patient_ids_are_used_unless_all_are_the_same(tmp_path, ids, patients):
    for number, patient in enumerate(ids):
        folder = tmp_path / "ab"[number // 2] / str(number)
        writers.write_series(folder, writers.scan(number), patient=patient)
    slices, _ = load_evaluation_data(tmp_path, SMALL, "ab")
    assert (len(set(slices.patients)), len(set(slices.studies))) == (patients, 4)


@pytest.mark.parametrize("has_ids", [True, False])
def test_single_dicom_slices_stay_with_their_patient_or_their_like(tmp_path, has_ids):
    rows = ["path,label"]
    for seed, copy in np.ndindex(10, 3):
        values = 4 * writers.texture(seed).astype(np.int16) - 1000 + copy
        patient = f"p{seed}" if has_ids else "anonymous"
        writers.write_dicom(tmp_path / f"{seed}-{copy}.dcm", values, patient=patient)
        rows.append(f"{seed}-{copy}.dcm,{seed % 2}")
    (tmp_path / "MetaInfo.csv").write_text("\n".join(rows))
    data = load_training_data(tmp_path, SMALL)
    splits = [data.train, data.val, data.test]
    assert sum(len({path.name[0] for path in paths(each)}) for each in splits) == 10
    assert len(set(data.test.studies)) == len(data.test) / (3 if has_ids else 1)
    assert reported(data.problems, "Patient ids are missing") != has_ids


def test_volumes_of_one_name_and_size_with_blank_edges_are_distinguished(tmp_path):
    for number in range(10):
        padded = np.pad(writers.scan(number, (4, 32, 32)), [(0, 0), (32, 32), (32, 32)])
        writers.write_nifti(tmp_path / "ab"[number % 2] / str(number) / "ct.nii", padded)
    data = load_training_data(tmp_path, SMALL)
    seen = {"trained_on": data.train.input_keys(), "validated_on": data.val.input_keys()}
    test, _ = load_evaluation_data(tmp_path, SMALL, "ab", **seen)
    assert paths(test) == paths(data.test)


def test_masks_beside_the_images_are_left_out(tmp_path):
    write_images(tmp_path, ["mask/images", "mask/masks", "b/images", "b/Masks"], count=5)
    report = summary(tmp_path)
    assert report["classes"] == {"b": 5, "mask": 5}
    assert reported(report["problems"], "10 masks are left out")


def test_many_unreadable_files_stop_training_and_are_listed_by_the_summary(tmp_path):
    write_images(tmp_path, "ab", count=5)
    for name in ("a/0.png", "b/1.png"):
        (tmp_path / name).write_bytes(b"broken")
    with pytest.raises(UserError, match=r"a/0.png is damaged.*1 more"):
        load_training_data(tmp_path, SMALL)
    report = summary(tmp_path)
    assert report["images"] == 8
    assert reported(report["problems"], "b/1.png is damaged")
    assert summary(tmp_path, split="test")["classes"] == report["splits"]["test"]["classes"]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ([], "holds no PNG"),
        (["."], "no class folders"),
        (["a"], "only the class 'a'"),
        (["a", "b"], "nothing for the val split"),
        (["test/a", "test/b"], "nothing for the train split"),
    ],
)
def test_sets_that_cannot_be_trained_on(tmp_path, folders, message):
    with pytest.raises(UserError, match=message):
        load_training_data(write_images(tmp_path, folders), SMALL)


def test_the_real_split_by_slice_is_kept_and_its_leak_named(shared):
    report = summary(shared / "data/ct/sars_cov2/split_by_slice.csv")
    assert report["classes"] == {"COVID": 1252, "non-COVID": 1229}
    assert [split["images"] for split in report["splits"].values()] == [1740, 241, 500]
    assert reported(report["problems"], "of 500 slices in test have a near-duplicate in train")


def test_the_real_shifted_set_takes_a_models_classes(shared):
    slices, _ = load_evaluation_data(shared / "data/ct/ucsd_test", SMALL, ["NonCOVID", "Covid"])
    assert len(slices) == 203
    assert all((each.path.parent.name == "COVID") == each.label for each in slices.samples)

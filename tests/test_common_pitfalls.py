"""Cases that users of other detectors, attack libraries and CT loaders often report."""

import gc
import json

import keras
import numpy as np
import pydicom
import pytest
import tensorflow as tf

import keras_advrobust
from keras_advrobust.attacks import PGD
from keras_advrobust.classification import Preprocessing
from keras_advrobust.classification.data.formats.volumes import read_volume
from keras_advrobust.classification.data.loading import load_input
from keras_advrobust.cli import main
from keras_advrobust.detection.data.synthetic import generate_shapes
from keras_advrobust.errors import UserError
from tests.classification.data import writers
from tests.detection.small_training import make_toy_batch, toy_model


@pytest.mark.slow
def test_batches_of_one_without_an_ema_and_with_a_class_id_of_0(tmp_path):
    generate_shapes(str(tmp_path / "data"), train=8, others=2)
    for path in (tmp_path / "data/annotations").iterdir():
        document = json.loads(path.read_text())
        document["categories"] = [{"id": 0, "name": "shape"}]
        for annotation in document["annotations"]:
            annotation["category_id"] = 0
        path.write_text(json.dumps(document))
    # At this size the coarsest level is one pixel, so its BatchNorm sees a single value.
    params = ["BATCH_SIZE=1", "IMAGE_SIZE=64", "STEPS=8", "train.average_decay=0"]
    params += ["train.evaluations=1", "DetAdvProp.attack=None"]
    flags = [f"--data={tmp_path}/data", f"--model_dir={tmp_path}/run", "--gin_file=demo.gin"]
    assert main(["train", *flags, *(f"--gin_params={param}" for param in params)]) == 0

    detector = keras_advrobust.load(tmp_path / "run")
    assert all(np.isfinite(weight).all() for weight in detector.network.get_weights())
    detector.score_threshold = 0
    found = detector.predict(tmp_path / "data/test/0000.jpg")
    assert {(each["class_id"], each["class_name"]) for each in found} == {(0, "shape")}


def test_fit_explains_a_dictionary_in_place_of_a_pair():
    images, targets = make_toy_batch()
    batches = tf.data.Dataset.from_tensors({"images": images, "bounding_boxes": targets})
    with pytest.raises(UserError, match=r"\(images, targets\)"):
        toy_model().fit(batches, verbose=0)


def small_classifier(shape):
    return keras.Sequential([keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(2)])


def test_an_attack_called_in_a_loop_keeps_nothing():
    model, images = small_classifier((4, 4, 3)), tf.random.uniform([9, 4, 4, 3])
    attack, labels = PGD(model, steps=2), tf.argmax(model(images), 1).numpy().tolist()

    def objects_after(counts):
        for count in counts:
            attack(images[:count], labels[:count])
        gc.collect()
        return len(gc.get_objects())

    before = objects_after([9, 8])
    assert objects_after([*range(1, 8)] * 5) - before < 35


def test_an_attack_on_whole_volumes_is_refused_rather_than_left_without_effect():
    with pytest.raises(UserError, match="count, height, width, channels"):
        PGD(small_classifier((3, 4, 3, 1)))(np.zeros((2, 3, 4, 3, 1)), [0, 1])


def test_padding_and_the_files_kind_do_not_change_a_slice(tmp_path):
    levels = writers.texture(0)
    levels[:4] = 0
    preprocessing = Preprocessing(32, window=(-490, 1020))  # four units to a level
    hounsfield = levels.astype(np.int16) * 4 - 1000
    png = writers.write_image(tmp_path / "a.png", levels)
    dicom = writers.write_dicom(tmp_path / "a.dcm", hounsfield)
    hounsfield[:4] = -2000
    padded = writers.write_nifti(tmp_path / "a.nii", hounsfield[None])
    for path in png, dicom, padded:
        np.testing.assert_allclose(
            load_input(path, preprocessing)[0, ..., 0], levels / 255, atol=1e-6
        )


def test_rle_dicom_is_read_and_an_unknown_compression_is_refused(tmp_path):
    scan, path = writers.scan(0, (1, 32, 32)), tmp_path / "a.dcm"
    content = pydicom.dcmread(writers.write_dicom(path, scan[0]))
    content.compress(pydicom.uid.RLELossless)
    content.save_as(path)
    np.testing.assert_array_equal(read_volume(path).hounsfield, scan)
    content.file_meta.TransferSyntaxUID = pydicom.uid.MPEG4HP41
    content.save_as(path)
    with pytest.raises(UserError, match=r"a\.dcm cannot be read"):
        read_volume(path)

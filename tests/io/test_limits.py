import io
import json
import os
import struct
import tarfile
import zipfile

import keras
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import keras_advrobust
from keras_advrobust.backbones.timm_checkpoint import TimmCheckpoint
from keras_advrobust.classification.data.loading import load_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.detection.data.datasets import open_for_evaluation
from keras_advrobust.detection.models.efficientdet import EfficientDet
from keras_advrobust.detection.models.pretrained import from_google_checkpoint
from keras_advrobust.errors import UserError
from keras_advrobust.io import archives, limits
from tests.detection.data.writers import make_scenes, write_coco, write_cvat, write_voc, write_yolo


@pytest.mark.parametrize(
    ("write", "name", "limit"),
    [
        (write_coco, "labels.json", limits.MAX_SET_FILE_BYTES),
        (write_cvat, "annotations.xml", limits.MAX_SET_FILE_BYTES),
        (write_voc, "Annotations/image 1.xml", limits.MAX_SMALL_FILE_BYTES),
        (write_yolo, "labels/image 1.txt", limits.MAX_SMALL_FILE_BYTES),
    ],
)
def test_an_oversized_label_file_is_refused_unread(write, name, limit, tmp_path):
    data = write(tmp_path, make_scenes())
    os.truncate(tmp_path / name, limit + 1)  # sparse, so it takes no room
    with pytest.raises(UserError, match=f"{name} has .* MB, and the limit"):
        open_for_evaluation(data)
    (tmp_path / name).unlink()


def test_too_many_boxes_are_refused(tmp_path):
    write_yolo(tmp_path, make_scenes())
    (tmp_path / "labels/image 1.txt").write_text(
        "0 .5 .5 .2 .2\n" * (limits.MAX_BOXES_PER_IMAGE + 1)
    )
    with pytest.raises(UserError, match=r"image 1\.jpg 50,001 boxes"):
        open_for_evaluation(tmp_path)


@pytest.mark.parametrize("write", [write_voc, write_cvat])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_xml_entities_are_refused(write, encoding, tmp_path):
    path = next(write(tmp_path, make_scenes(counts=[1])).rglob("*.xml"))
    doctype = '<!DOCTYPE a [<!ENTITY a "ant"><!ENTITY b "&a;&a;">]>'
    path.write_text(doctype + path.read_text("utf-8").replace("ant", "&b;"), encoding)
    with pytest.raises(UserError, match="defines XML entities"):
        open_for_evaluation(tmp_path)


def pack(path, names):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name in names:
                archive.writestr(name, "text")
    else:
        with tarfile.open(path, "w") as archive:
            for member in map(tarfile.TarInfo, names):
                member.size = 4
                archive.addfile(member, io.BytesIO(b"text"))
    return path


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.mark.parametrize("archive", ["a.zip", "a.tar"])
@pytest.mark.parametrize("name", ["../left", "a\\..\\..\\left", "{}/left", "C:left"])
def test_an_archive_whose_paths_leave_its_folder_writes_nothing(archive, name, folder, tmp_path):
    with pytest.raises(UserError, match="leaves its folder"):
        archives.unpack(pack(tmp_path / archive, ["fine", name.format(tmp_path)]), folder)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [archive, "out"]


def test_links_oversized_and_damaged_archives_are_refused(folder, tmp_path, monkeypatch):
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, ".."
    with tarfile.open(tmp_path / "link.tar", "w") as archive:
        archive.addfile(link)
    (tmp_path / "cut.zip").write_bytes(pack(tmp_path / "large.zip", ["a", "b"]).read_bytes()[:40])
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 7)
    for name, message in ("link.tar", "the link"), ("large.zip", "room"), ("cut.zip", "Cannot"):
        with pytest.raises(UserError, match=message):
            archives.unpack(tmp_path / name, folder)


def test_zips_from_macos_and_powershell_keep_their_names(folder, tmp_path):
    path = tmp_path / "set.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("set\\", "")
        archive.writestr("set\\cafXX.jpg", "pixels")
    path.write_bytes(path.read_bytes().replace(b"XX", "é".encode()))  # UTF-8, but not flagged
    archives.unpack(path, folder)
    assert (folder / "set/café.jpg").read_text() == "pixels"


def test_a_tar_may_separate_folders_with_backslashes(folder, tmp_path):
    archives.unpack(pack(tmp_path / "a.tar", ["set\\a.txt", "./b.txt"]), folder)
    assert (folder / "set/a.txt").read_text() == (folder / "b.txt").read_text() == "text"


def test_a_volume_that_claims_too_many_voxels_is_refused(tmp_path):
    path = tmp_path / "a.nii"
    sitk.WriteImage(sitk.GetImageFromArray(np.zeros((2, 2, 2), np.int16)), str(path))
    content = path.read_bytes()
    path.write_bytes(content[:42] + struct.pack("<3h", 1300, 1300, 1300) + content[48:])
    with pytest.raises(UserError, match="voxels, the limit"):
        load_input(path, Preprocessing())


def test_a_tiff_that_claims_too_many_pixels_is_refused(tmp_path):
    path = tmp_path / "a.tif"
    Image.new("L", (77, 77)).save(path)
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", 77), struct.pack("<I", 16000)))
    with pytest.raises(UserError, match="pixels, the limit"):
        load_input(path, Preprocessing())


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_pickled_weights_are_refused_and_not_run(name, tmp_path):
    config = '{"architecture": "a", "pretrained_cfg": {"mean": [0], "std": [1]}}'
    (tmp_path / "config.json").write_text(config)
    (tmp_path / name).write_text(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.")
    with pytest.raises(UserError, match=r"needs timm's model\.safetensors"):
        TimmCheckpoint.open(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_checkpoints_archive_cannot_write_outside_its_folder(tmp_path):
    with pytest.raises(UserError, match="leaves its folder"):
        from_google_checkpoint(
            pack(tmp_path / "a.tar", ["../model.index"]), "advprop", (64, 64), EfficientDet
        )


def test_code_in_a_model_file_is_refused_and_not_run(tmp_path):
    layer = keras.layers.Lambda(lambda x, path: (__import__("os").mkdir(path), x)[1])
    layer.arguments = {"path": str(tmp_path / "ran")}
    config = keras.saving.serialize_keras_object(layer) | {"build_config": {"input_shape": [1]}}
    (tmp_path / "run.json").write_text('{"format_version": 1, "task": "detection"}')
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("keras_advrobust.json", "{}")
    with pytest.raises(UserError, match="not saved by keras-advrobust") as refusal:
        keras_advrobust.load(tmp_path)
    assert "safe_mode" in str(refusal.value.__cause__)
    assert not (tmp_path / "ran").exists()

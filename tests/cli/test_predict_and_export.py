import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorflow.core.protobuf import saved_model_pb2

import keras_advrobust
from keras_advrobust.cli import main
from tests.prediction.videos import read_video, write_video
from tests.serving.awkward_images import write_awkward_images
from tests.serving.rest_mock import manuals_client


@pytest.fixture(scope="module")
def inputs(shapes, tmp_path_factory):
    """Three sizes, with a grey PNG and a photo that its EXIF tag rotates."""
    folder = tmp_path_factory.mktemp("inputs")
    first, second, third = (Image.open(f"{shapes}/test/000{number}.jpg") for number in range(3))
    first.save(folder / "a.jpg")
    second.resize((300, 280)).convert("L").save(folder / "b.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    third.resize((150, 170)).rotate(90, expand=True).save(folder / "c.JPG", exif=exif)
    return folder


@pytest.fixture(scope="module")
def detector(trained):
    return keras_advrobust.load(trained)


@pytest.fixture(scope="module")
def predictions(trained, inputs, tmp_path_factory):
    output = tmp_path_factory.mktemp("predictions")
    assert (
        main(["predict", f"--model_dir={trained}", f"--input={inputs}", f"--output={output}"]) == 0
    )
    assert Image.open(output / "annotated/c.JPG.jpg").size == (150, 170)
    return json.loads((output / "predictions.json").read_text())


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    base = tmp_path_factory.mktemp("serving")
    (base / "9").mkdir()
    assert main(["export", f"--model_dir={trained}", f"--output={base}"]) == 0
    assert sorted(path.name for path in base.iterdir()) == ["10", "9"]
    return base / "10"


def assert_same_records(outputs, records):
    assert sum(len(record["detections"]) for record in records) > 0
    for row, record in enumerate(records):
        found = record["detections"]
        assert outputs["num_detections"][row] == len(found)
        for rank, expected in enumerate(found):
            np.testing.assert_allclose(
                outputs["detection_boxes"][row, rank], expected["box"], atol=0.01
            )
            assert outputs["detection_scores"][row, rank] == pytest.approx(
                expected["score"], abs=1e-4
            )
            assert outputs["detection_classes"][row, rank] == expected["class_id"]
            assert outputs["detection_class_names"][row, rank] == expected["class_name"].encode()
        assert not outputs["detection_scores"][row, len(found) :].any()


@pytest.mark.parametrize("batch", [1, 3])
def test_saved_model_cli_agrees_with_predict(exported, inputs, predictions, batch, tmp_path):
    records = predictions[:batch]
    encoded = [(inputs / record["file"]).read_bytes() for record in records]
    np.save(tmp_path / "input.npy", np.array(encoded, object))
    program = Path(sys.executable).with_name("saved_model_cli")
    flags = f"--dir={exported}", "--tag_set=serve", "--signature_def=serving_default"
    files = f"--inputs=image_bytes={tmp_path}/input.npy", f"--outdir={tmp_path}/out"
    subprocess.run([program, "run", *flags, *files], check=True)
    outputs = {p.stem: np.load(p, allow_pickle=True) for p in (tmp_path / "out").iterdir()}
    assert_same_records(outputs, records)


@pytest.mark.usefixtures("graph_optimizer")
def test_pixels_signature_and_python_api_agree(exported, detector, inputs, predictions):
    pixels = np.asarray(Image.open(inputs / "a.jpg"))
    outputs = tf.saved_model.load(exported).signatures["pixels"](pixels=pixels[None])
    assert_same_records({name: value.numpy() for name, value in outputs.items()}, predictions[:1])
    assert detector.predict(inputs) == predictions


def test_the_manuals_client_agrees_with_predict_on_awkward_images(
    exported, detector, inputs, tmp_path
):
    shown = write_awkward_images(tmp_path, Image.open(inputs / "a.jpg").resize((150, 130)))
    records = {record["file"]: record for record in detector.predict(tmp_path)}
    with manuals_client(exported) as ask:
        refused, *responses = ask([tmp_path / name for name in ("dark16.png", *shown)])
    assert "all but black" in refused["error"]
    assert refused["num_detections"] == -1
    assert set(refused["detection_classes"]) == {-1}
    assert not np.any(refused["detection_boxes"])
    assert not any(refused["detection_scores"] + refused["detection_class_names"])
    assert not any(response["error"] for response in responses)
    assert "all but black" in records["dark16.png"]["error"]
    outputs = {name: np.array([response[name] for response in responses]) for name in responses[0]}
    outputs["detection_class_names"] = np.char.encode(outputs["detection_class_names"])
    assert_same_records(outputs, [records[name] for name in shown])
    for name, pixels in shown.items():
        as_seen = [found["score"] for found in detector.predict(pixels)]
        scores = [found["score"] for found in records[name]["detections"]]
        # JPEG decoders differ by a level, which can take a score across the threshold.
        for pair in itertools.zip_longest(scores, as_seen, fillvalue=detector.score_threshold):
            np.testing.assert_allclose(*pair, atol=0.01)


def test_a_phones_video_gets_the_boxes_of_its_upright_frames(
    trained, detector, inputs, tmp_path, monkeypatch
):
    upright = np.asarray(Image.open(inputs / "a.jpg").resize((160, 128)))
    sideways = [np.rot90(upright)] * 5
    video = write_video(tmp_path / "clip.MOV", sideways, clockwise=90)
    compressed, _ = read_video(write_video(tmp_path / "unturned.MOV", sideways))
    threshold = detector.score_threshold / 2  # so that compression cannot hide the best box
    monkeypatch.setattr(detector, "score_threshold", threshold)
    flags = f"--model_dir={trained}", f"--input={video}", f"--output={tmp_path}"
    assert main(["predict", *flags, f"--score_threshold={threshold}"]) == 0
    records = json.loads((tmp_path / "predictions.json").read_text())
    assert [record["frame"] for record in records] == [0, 1, 2, 3, 4]
    for record, frame in zip(records, compressed, strict=True):
        found, expected = record["detections"][0], detector.predict(np.rot90(frame, -1))[0]
        assert found["class_id"] == expected["class_id"]
        np.testing.assert_allclose(found["box"], expected["box"], atol=0.1)
    frames, _ = read_video(tmp_path / "annotated/clip.MOV.mp4")
    assert frames.shape == (5, 128, 160, 3)
    assert np.abs(frames[0].astype(int) - upright).max() > 100  # the boxes


def test_export_holds_only_what_a_stock_server_runs(exported, detector):
    model = saved_model_pb2.SavedModel.FromString((exported / "saved_model.pb").read_bytes())
    graph = model.meta_graphs[0].graph_def
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    # Those that only a build with oneDNN has, such as _MklNativeConv2D, are not among raw_ops.
    public = {name for name in dir(tf.raw_ops) if not name.startswith(("_", "Mkl"))}
    assert {"Conv2D", "IgnoreErrorsDataset"} <= {node.op for node in nodes} <= public
    assert not any("_kernel" in node.attr for node in nodes)  # a label that asks for such a kernel
    assert not {node.op for node in nodes} & {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
    for item in [*functions, *nodes]:
        assert "_gradient_op_type" not in item.attr
        assert not ("_XlaMustCompile" in item.attr and item.attr["_XlaMustCompile"].b)
    variables = tf.saved_model.load(exported).variables
    plain = detector.network
    assert sum(np.prod(variable.shape) for variable in variables) == plain.count_params()


def test_one_bad_file_does_not_lose_the_others(trained, inputs, error_of, tmp_path):
    folder = shutil.copytree(inputs, tmp_path / "in")
    (folder / "a.jpg").write_text("not an image")
    message = error_of(
        ["predict", f"--model_dir={trained}", f"--input={folder}", f"--output={folder}"]
    )
    assert "a.jpg is damaged" in message
    records = json.loads((folder / "predictions.json").read_text())
    assert ["detections" in record for record in records] == [False, True, True]

import io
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


def assert_same_answers(outputs, records):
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
    assert_same_answers(outputs, records)


def test_pixels_signature_and_python_api_agree(exported, trained, inputs, predictions):
    pixels = np.asarray(Image.open(io.BytesIO((inputs / "a.jpg").read_bytes())))
    outputs = tf.saved_model.load(exported).signatures["pixels"](pixels=pixels[None])
    assert_same_answers({name: value.numpy() for name, value in outputs.items()}, predictions[:1])
    assert keras_advrobust.load(trained).predict(inputs / "a.jpg") == predictions[0]["detections"]


def test_export_holds_only_what_a_stock_server_runs(exported, trained):
    model = saved_model_pb2.SavedModel.FromString((exported / "saved_model.pb").read_bytes())
    functions = model.meta_graphs[0].graph_def.library.function
    nodes = [node for function in functions for node in function.node_def]
    assert not {node.op for node in nodes} & {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
    for item in [*functions, *nodes]:
        assert "_gradient_op_type" not in item.attr
        assert not ("_XlaMustCompile" in item.attr and item.attr["_XlaMustCompile"].b)
    variables = tf.saved_model.load(exported).variables
    plain = keras_advrobust.load(trained).network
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

"""Export, on small classifiers. The detector's is in tests/cli/test_predict_and_export.py."""

import concurrent.futures
import dataclasses
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorflow_serving.apis import prediction_log_pb2

from keras_advrobust.classification import Preprocessing, SliceClassifier
from keras_advrobust.errors import UserError
from keras_advrobust.serving import saved_model as export_module
from keras_advrobust.serving.saved_model import export, publish, serving
from tests.serving.awkward_images import write_awkward_images
from tests.serving.rest_mock import manuals_client


def classifier(*layers):
    head = [keras.layers.Flatten(), keras.layers.Dense(2), *layers]
    network = keras.Sequential([keras.Input((8, 8, 3)), *head])
    return SliceClassifier(network, ["clear", "opacité"], Preprocessing(8))


@dataclasses.dataclass
class PixelsOnly:
    """Saves the time that the image decoder takes to export."""

    whole: SliceClassifier

    @property
    def network(self):
        return self.whole.network

    def signatures(self):
        return {"pixels": self.whole.signatures()["pixels"]}


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    return classifier(keras.layers.Softmax())


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    return export(model, tmp_path_factory.mktemp("serving"))


def test_the_manuals_client_agrees_with_predict_on_awkward_images(model, exported, tmp_path):
    picture = Image.fromarray(np.random.randint(0, 256, (3, 4, 3), np.uint8)).resize((40, 24))
    shown = write_awkward_images(tmp_path, picture)
    records = {record.pop("file"): record for record in model.predict(tmp_path)}
    with manuals_client(exported) as ask:
        refused, *responses = ask([tmp_path / name for name in ("dark16.png", *shown)])
    assert "blank or washed out" in refused.pop("error")
    assert refused == {"class_name": "", "probabilities": [-1, -1], "logits": [0, 0]}
    assert not any(response["error"] for response in responses)
    assert "blank or washed out" in records["dark16.png"]["error"]
    for (name, pixels), response in zip(shown.items(), responses, strict=True):
        predicted = list(records[name]["probabilities"].values())
        np.testing.assert_allclose(response["probabilities"], predicted, atol=1e-5)
        assert response["class_name"] == records[name]["class_name"]
        as_seen = model.network(model.preprocessing.from_pixels(pixels)[None])[0]
        np.testing.assert_allclose(
            predicted, as_seen, atol=0.005
        )  # JPEG decoders differ by a level


def test_simultaneous_requests_with_bad_images_get_their_own_responses(exported):
    good = [tf.io.encode_png(np.full((9, 9, 3), 30 * n, np.uint8)).numpy() for n in range(8)]
    with serving(exported) as serve, concurrent.futures.ThreadPoolExecutor(8) as pool:

        def ask(*images):
            return serve("serving_default", {"image_bytes": np.array(images, object)})

        expected = ask(*good)["logits"]
        responses = list(pool.map(lambda image: ask(image[:40], image, b""), good))
    for response, logits in zip(responses, expected, strict=True):
        assert [b"is damaged" in error for error in response["error"]] == [True, False, True]
        np.testing.assert_allclose(response["logits"][1], logits, atol=1e-5)


def test_an_export_that_reads_no_image_is_refused(model, tmp_path, monkeypatch):
    def fail(self, encoded):
        return tf.fill([8, 8, 3], tf.strings.to_number(encoded))

    monkeypatch.setattr(Preprocessing, "from_bytes", fail)
    with pytest.raises(UserError, match="refuses a valid image"):
        export(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_each_signature_has_a_warm_up_request_that_runs(exported):
    path = exported / "assets.extra/tf_serving_warmup_requests"
    entries = tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
    requests = [prediction_log_pb2.PredictionLog.FromString(e).predict_log.request for e in entries]
    names = [request.model_spec.signature_name for request in requests]
    assert names == ["serving_default", "pixels", "hounsfield"]
    with serving(exported) as serve:
        for name, request in zip(names, requests, strict=True):
            inputs = {key: tf.make_ndarray(value) for key, value in request.inputs.items()}
            np.testing.assert_allclose(serve(name, inputs)["probabilities"].sum(1), 1, rtol=1e-6)


def test_exports_that_race_get_a_version_each(tmp_path, monkeypatch):
    drafts = [tmp_path / f".draft{number}" for number in range(4)]
    for draft in drafts:
        draft.mkdir()
        (draft / "saved_model.pb").write_text(draft.name)
    all_have_listed, iterdir = threading.Barrier(len(drafts)), Path.iterdir

    def list_and_wait(folder):
        entries = list(iterdir(folder))
        all_have_listed.wait(30)
        return entries

    with monkeypatch.context() as patch, concurrent.futures.ThreadPoolExecutor(4) as pool:
        patch.setattr(Path, "iterdir", list_and_wait)
        versions = list(pool.map(lambda draft: publish(draft, tmp_path), drafts))
    assert sorted(version.name for version in versions) == ["1", "2", "3", "4"]
    for draft, version in zip(drafts, versions, strict=True):
        assert (version / "saved_model.pb").read_text() == draft.name


def test_a_saved_model_with_other_weights_never_becomes_a_version(tmp_path, monkeypatch):
    write = export_module.write_saved_model

    def write_stale_weights(network, *arguments):
        write(network, *arguments)
        assert not list(tmp_path.glob("[!.]*"))
        network.layers[-1].bias.assign([0.02, 0])

    monkeypatch.setattr(export_module, "write_saved_model", write_stale_weights)
    with pytest.raises(UserError, match="differs from the Keras model"):
        export(PixelsOnly(classifier()), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype), x.shape), "Python"),
        (tf.function(lambda x: 2 * x, jit_compile=True), "XLA"),
        (lambda x: x * np.nan, "NaN"),
    ],
)
def test_what_a_server_could_not_run_is_refused(function, message, tmp_path):
    layer = keras.layers.Lambda(lambda x: function(x), output_shape=(2,))
    with pytest.raises(UserError, match=message):
        export(PixelsOnly(classifier(layer)), tmp_path)
    assert not list(tmp_path.iterdir())

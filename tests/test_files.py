import shutil
import types

import tensorflow as tf

from keras_advrobust.files import any_path, write_text


def test_a_file_goes_to_gcs_in_one_upload_under_its_final_name(tmp_path, monkeypatch):
    def upload(source, address, overwrite=False):
        target = tmp_path / address.removeprefix("gs://bucket/run/")
        assert overwrite or not target.exists()
        shutil.copy(source, target)

    monkeypatch.setattr(tf.io, "gfile", types.SimpleNamespace(makedirs=lambda _: None, copy=upload))
    for text in "first", "second":
        write_text(any_path("gs://bucket/run/.lock"), text)
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {".lock": text}

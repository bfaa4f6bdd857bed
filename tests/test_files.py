import shutil
import subprocess
import sys
import tempfile
import types
import zipfile
from pathlib import Path

import tensorflow as tf

from keras_advrobust.utils.files import any_path, write_text

HOLDER = """
import sys
from pathlib import Path
from keras_advrobust.utils.files import atomic_path
from keras_advrobust.io import archives

archives.unpack_to_temp(Path("set.zip"))
with atomic_path(Path("out/a.json")) as temporary:
    temporary.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


def test_a_file_goes_to_gcs_in_one_upload_under_its_final_name(tmp_path, monkeypatch):
    def upload(source, address, overwrite=False):
        target = tmp_path / address.removeprefix("gs://bucket/run/")
        assert overwrite or not target.exists()
        shutil.copy(source, target)

    monkeypatch.setattr(tf.io, "gfile", types.SimpleNamespace(makedirs=lambda _: None, copy=upload))
    for text in "first", "second":
        write_text(any_path("gs://bucket/run/.lock"), text)
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {".lock": text}


def test_scratch_folders_are_cleared_only_once_their_process_is_dead(tmp_path, monkeypatch):
    temporary, out = tmp_path / "temp", tmp_path / "out"
    own = {temporary / "keras-advrobust-checkout", out / ".partial-notes"}
    for folder in own:
        folder.mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("a.txt", "a")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def scratch_after_more_work():
        write_text(out / "b.json", "[]")
        write_text(any_path("ram://files/b.json"), "[]")  # staged in the temporary folder
        return {*temporary.iterdir(), *out.glob(".*")}

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], cwd=tmp_path, **pipes) as holder:
        assert holder.stdout.readline()
        assert len(scratch_after_more_work() - own) == 2
        holder.kill()
    assert scratch_after_more_work() == own


def test_a_partial_file_of_an_earlier_release_is_cleared(tmp_path):
    (tmp_path / ".partial-k2x9_abc").mkdir()
    (tmp_path / ".partial-k2x9_abc/predictions.json").write_text("[")
    write_text(tmp_path / "a.json", "[]")
    assert list(tmp_path.iterdir()) == [tmp_path / "a.json"]

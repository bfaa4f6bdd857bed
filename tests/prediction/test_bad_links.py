from pathlib import Path

import pytest

from keras_advrobust.detection import Detector
from tests.evaluation.toys import SIZE, Patches, brightness_model, write_boxes


@pytest.mark.parametrize(
    "make", [lambda: Detector(Patches(2), {0: "a", 1: "b"}, SIZE), brightness_model]
)
def test_links_to_themselves_do_not_stop_prediction(make, tmp_path):
    write_boxes(tmp_path, images=2)
    for name in "loop", "loop.png", "loop.mp4", "loop.nii", "loop.dcm":
        (tmp_path / name).symlink_to(name)
    records = {record["file"]: record for record in make().predict(tmp_path)}
    assert [name for name, record in records.items() if "error" not in record] == ["0.png", "1.png"]
    assert "loop.png cannot be read" in records["loop.png"]["error"]


def test_a_file_that_cannot_be_opened_does_not_stop_ct_prediction(tmp_path, monkeypatch):
    write_boxes(tmp_path, images=1)
    (tmp_path / "IM1").touch()
    open_path = Path.open

    def refuse(path, *arguments, **options):
        if path.name == "IM1":
            raise PermissionError(13, "Permission denied")
        return open_path(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", refuse)
    bad, good = brightness_model().predict_files([tmp_path / "IM1", tmp_path / "0.png"])
    assert "IM1 cannot be read (Permission denied)" in bad.record["error"]
    assert "class_name" in good.record

import keras

from keras_advrobust.run_folder import RunFolder
from keras_advrobust.utils.files import write_text


def test_an_auxiliary_weight_that_was_not_saved_keeps_its_value(tmp_path):
    run = RunFolder(tmp_path)
    run.save_auxiliary([keras.Variable([2.0], name="saved")])
    saved, new = (keras.Variable([1.0], name=name) for name in ("saved", "new"))
    assert run.restore_auxiliary([saved, new])
    assert (saved.numpy().item(), new.numpy().item()) == (2, 1)
    assert not run.restore_auxiliary([new])


def test_a_report_may_name_a_file_whose_name_is_not_utf_8(tmp_path):
    write_text(tmp_path / "report.html", "caf\udce9.jpg")
    assert (tmp_path / "report.html").read_bytes() == b"caf?.jpg"

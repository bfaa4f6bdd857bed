"""What predict may replace, and what it leaves when it is cut short."""

import contextlib
import errno
import json
import resource
import shutil

import numpy as np
import pytest
from PIL import Image

from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Prediction
from keras_advrobust.io.images import list_images
from keras_advrobust.io.video import Frame, video_writer
from keras_advrobust.prediction import write_predictions
from tests.prediction.scripted import RECORD, Scripted, contents, photos, records


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def pictures(out):
    return sorted(str(path.relative_to(out / "annotated")) for path in out.glob("annotated/**/*.*"))


@contextlib.contextmanager
def file_size_limit(size):
    """The system then refuses a write part of the way through, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("predictions.json", '[{"image_id": 1, "bbox": [0, 0, 1, 1]}]'),
        ("predictions.json", '[\n{"file": "a.jpg", "label": "cat"}\n]\n'),
        ("predictions.json", ""),
        ("predictions.json/a.txt", "notes"),
        ("annotated", "notes"),
        ("annotated/0.jpg", "a drawing"),
    ],
)
@pytest.mark.parametrize("after_a_run", [False, True])
def test_a_user_s_file_is_refused_before_any_work(tmp_path, out, name, content, after_a_run):
    source, model = photos(tmp_path / "in", 2), Scripted()
    if after_a_run:
        write_predictions(Scripted(), source, out)
        (out / "predictions.json").unlink()
        shutil.rmtree(out / "annotated")
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text(content)
    before = contents(out)
    with pytest.raises(UserError, match=name.partition("/")[0]):
        write_predictions(model, source, out)
    assert (model.predicted, contents(out)) == (0, before)


@pytest.mark.parametrize("name", ["predictions.json", "annotated/1.jpg"])
def test_output_that_was_edited_is_the_user_s(tmp_path, out, name):
    source = photos(tmp_path / "in", 2)
    write_predictions(Scripted(), source, out)
    (out / name).write_bytes((out / name).read_bytes() + b" ")
    before = contents(out)
    with pytest.raises(UserError, match="has been changed"):
        write_predictions(Scripted(), source, out)
    assert contents(out) == before


def test_earlier_output_is_replaced_whole_and_a_user_s_addition_stays(tmp_path, out):
    photos(tmp_path / "first/deep", 3)
    write_predictions(Scripted(), tmp_path / "first", out)
    shutil.copy(out / "annotated/deep/0.jpg", out / "annotated/best.jpg")
    moved = shutil.copytree(out, tmp_path / "moved", copy_function=shutil.copy)
    write_predictions(Scripted(), photos(tmp_path / "second", 1), moved)
    assert records(moved) == [{"file": "0.jpg"} | RECORD]
    assert sorted(path.name for path in moved.glob("annotated/*")) == ["0.jpg", "best.jpg"]
    write_predictions(Scripted(), tmp_path / "second", moved, pictures=False)
    assert pictures(moved) == ["best.jpg"]


def test_the_first_release_s_output_is_replaced_whole(tmp_path, out):
    (out / "annotated/.partial-k2x9_abc").mkdir(parents=True)
    (out / ".annotated").touch()
    (out / "predictions.json").write_text(f"[\n{json.dumps({'file': 'a.png'} | RECORD)}\n]\n")
    for name in "a.png.jpg", "stale.jpg":
        Image.new("RGB", (8, 8)).save(out / "annotated" / name, quality=92)
    with video_writer(out / "annotated/b.mp4", 16, 16, 5) as append:
        append(np.zeros((16, 16, 3), np.uint8))
    Image.new("RGB", (8, 8)).save(out / "annotated/mine.jpg")
    write_predictions(Scripted(), photos(tmp_path / "in", 1), out)
    assert records(out) == [{"file": "0.jpg"} | RECORD]
    assert sorted(path.name for path in out.glob("annotated/*")) == ["0.jpg", "mine.jpg"]


def test_output_inside_the_data_is_not_data_even_while_it_is_written(tmp_path):
    source, seen = photos(tmp_path / "scans", 3), []
    model = Scripted(lambda _: seen.append(len(list_images(source))))
    write_predictions(model, source, source / "predictions")
    assert [*seen, len(list_images(source))] == [3] * 4


def test_without_pictures_a_user_s_annotated_folder_is_input_like_any_other(tmp_path):
    photos(tmp_path / "annotated", 2)
    write_predictions(Scripted(), tmp_path, tmp_path, pictures=False)
    assert [record["file"] for record in records(tmp_path)] == [f"annotated/{n}.jpg" for n in "01"]
    assert len(list_images(tmp_path)) == 2


def test_our_pictures_are_not_deleted_to_be_read(tmp_path, out):
    write_predictions(Scripted(), photos(tmp_path / "in", 1), out)
    with pytest.raises(UserError, match="Choose another output folder"):
        write_predictions(Scripted(), out / "annotated", out, pictures=False)
    assert pictures(out) == ["0.jpg"]


@pytest.mark.parametrize(
    ("error", "raised"),
    [(KeyboardInterrupt, KeyboardInterrupt), (MemoryError, MemoryError), (OSError, UserError)],
)
def test_whatever_stops_it_the_finished_records_stay(tmp_path, out, error, raised):
    def fail(predicted):
        if predicted == 2:
            raise error

    source = photos(tmp_path / "in", 4)
    with pytest.raises(raised):
        write_predictions(Scripted(fail), source, out)
    *finished, notice = records(out)
    assert finished == [{"file": name} | RECORD for name in pictures(out)]
    assert (len(finished), notice["file"], notice["partial"]) == (2, "2.jpg", True)
    assert not list(out.rglob(".partial-*"))
    write_predictions(Scripted(), source, out)
    assert len(records(out)) == 4


def test_a_command_that_cannot_start_keeps_the_earlier_output(tmp_path, out):
    def fail(_):
        raise MemoryError

    write_predictions(Scripted(), photos(tmp_path / "in", 2), out)
    before = contents(out)
    with pytest.raises(MemoryError):
        write_predictions(Scripted(fail), tmp_path / "in", out)
    assert contents(out) == before


def test_a_video_that_is_cut_short_is_reported_as_unfinished(tmp_path, out):
    class Frames(Scripted):
        def predict_files(self, paths):
            for number in range(2):
                yield Prediction(paths[0], RECORD, self.draw, Frame(number, 0, 5, 9))
            raise KeyboardInterrupt

    (tmp_path / "a.mp4").touch()
    with pytest.raises(KeyboardInterrupt):
        write_predictions(Frames(), tmp_path / "a.mp4", out)
    assert [(r["file"], "partial" in r) for r in records(out)] == [
        ("a.mp4", partial) for partial in (False, False, True)
    ]
    assert not list(out.glob("annotated/*"))


@pytest.mark.parametrize("size", range(700, 770, 10))
def test_a_full_disk_keeps_the_records_that_fit(tmp_path, out, size):
    source = photos(tmp_path / "in", 20)
    with pytest.raises(UserError, match="partial") as caught, file_size_limit(size):
        write_predictions(Scripted(), source, out, pictures=False)
    *finished, notice = records(out)
    names = sorted(path.name for path in source.iterdir())
    assert len(finished) >= 8
    assert finished == [{"file": name} | RECORD for name in names[: len(finished)]]
    assert (notice["file"], notice["partial"]) == (names[len(finished)], True)
    assert f"first {len(finished)} of 20" in str(caught.value)


def test_no_room_for_pictures_is_an_error_that_costs_no_record(tmp_path, out, monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    source = photos(tmp_path / "in", 3)
    monkeypatch.setattr(Image.Image, "save", no_room)
    with pytest.raises(UserError, match=r"No space left.*partial.*3 of 3"):
        write_predictions(Scripted(), source, out)
    assert len(records(out)) == 3

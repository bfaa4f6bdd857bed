"""Folders that cannot be read or are not the user's, and an index in place of a folder."""

import errno
import os
from pathlib import Path

import pytest

from keras_advrobust.classification.data.inputs import find_inputs
from keras_advrobust.classification.data.layouts import read_index
from keras_advrobust.classification.data.loading import load_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.errors import UserError
from tests.classification.data import writers


def write_images(root, *folders):
    return [writers.write_image(root / each / "1.png", writers.texture(0)) for each in folders]


@pytest.fixture
def close(monkeypatch):
    """Makes a folder unreadable, even for root."""
    closed, scandir = set(), os.scandir

    def refusing(path):
        if not isinstance(path, int) and Path(path) in closed:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    return closed.add


def labels(root):
    return sorted({entry.label for entry in read_index(root)[0]})


@pytest.mark.parametrize(
    ("layout", "closed"),
    [
        ("{label}/{split}", "."),
        ("{label}", "c"),
        ("{split}/{label}", "test"),
        ("{split}/{label}", "test/c"),
        ("{label}/{split}", "c/test"),
        ("studies/CT-{number}", "studies/CT-2"),
    ],
)
def test_an_unreadable_split_or_class_folder_stops_the_reading(tmp_path, close, layout, closed):
    for split in "train", "test":
        for number, label in enumerate("abc"):
            write_images(tmp_path, layout.format(split=split, label=label, number=number))
    close(tmp_path / closed)
    with pytest.raises(UserError, match=f"{tmp_path / closed} cannot be read: Permission denied"):
        labels(tmp_path)


def test_a_split_whose_link_leads_nowhere_stops_the_reading(tmp_path):
    write_images(tmp_path, "train/a", "train/b")
    (tmp_path / "test").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match="test leads nowhere"):
        labels(tmp_path)


@pytest.mark.parametrize(
    ("folder", "is_closed"),
    [("lost+found", True), ("lost+found", False), ("$RECYCLE.BIN", False), ("a/p9", True)],
)
def test_other_folders_and_links_are_reported_and_left_out(tmp_path, close, folder, is_closed):
    expected = write_images(tmp_path, "a", "b")
    write_images(tmp_path, f"{folder}/inside")
    (tmp_path / "itself").symlink_to(tmp_path / "itself")
    if is_closed:
        close(tmp_path / folder)
    _, problems = read_index(tmp_path)
    assert labels(tmp_path) == ["a", "b"]
    assert find_inputs(tmp_path) == (expected, problems)
    link, other = map(str, problems)
    assert f"{tmp_path / 'itself'} leads nowhere" in link
    assert str(tmp_path / folder) in other


@pytest.mark.parametrize("output", [".", "predictions", "a"])
@pytest.mark.parametrize("mark", [".annotated", ".keras-advrobust-output"])
def test_the_pictures_of_predict_are_no_class_and_no_input(tmp_path, output, mark):
    expected = write_images(tmp_path, "a", "b")
    write_images(tmp_path / output, "annotated", "annotated/a")
    (tmp_path / output / mark).write_text("" if mark == ".annotated" else "annotated\n")
    assert [entry.path for entry in read_index(tmp_path)[0]] == expected


def test_a_users_own_class_may_be_named_annotated(tmp_path):
    write_images(tmp_path, "annotated", "plain")
    assert labels(tmp_path) == ["annotated", "plain"]


@pytest.mark.parametrize(
    "text",
    [
        "path\nb/1.png\nseries\nscout.dcm\na/1.png\nb/1.png",
        "Image\n\nfile;label;split\nb\\1.png;x;fold1\nseries;;\nscout.dcm;y;\na/1.png;?;test",
    ],
)
def test_an_index_gives_the_inputs_that_it_lists(tmp_path, text):
    first, second, _ = write_images(tmp_path, "b", "a", "unlisted")
    series = writers.write_series(tmp_path / "series", writers.scan())
    writers.write_dicom(tmp_path / "scout.dcm", writers.scan()[0], axes=writers.CORONAL)
    (tmp_path / "index.csv").write_text(text)
    inputs, problems = find_inputs(tmp_path / "index.csv")
    assert inputs == [first, series, second]
    assert "scout.dcm" in str(problems[-1])


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,b\n1,2", "Start it with: path$"), ("path\n2.png", r"2.png \(line 2\).*move the index")],
)
def test_an_index_that_lists_no_inputs_says_why(tmp_path, text, message):
    (tmp_path / "index.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        find_inputs(tmp_path / "index.csv")


def test_a_file_of_another_kind_need_not_be_removed(tmp_path):
    (tmp_path / "labels.json").write_text("{}")
    with pytest.raises(UserError, match=r"is not TIFF.*Give one of these\.$"):
        load_input(tmp_path / "labels.json", Preprocessing(8))

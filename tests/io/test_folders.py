import pytest

from keras_advrobust.errors import UserError
from keras_advrobust.io.folders import visible_files
from keras_advrobust.io.images import list_images
from tests.io.locks import lock


def test_links_to_folders_are_followed_but_not_in_circles(tmp_path):
    for name in "set/a/1.png", "set/.hidden/2.png", "set/__MACOSX/3.png", "elsewhere/4.png":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/a/loop").symlink_to(tmp_path / "set")
    assert list_images(tmp_path / "set") == [tmp_path / "set/a/1.png", tmp_path / "set/b/4.png"]


def test_what_cannot_be_read_is_reported_or_raises_if_it_is_required(tmp_path, monkeypatch):
    (tmp_path / "1.png").touch()
    (tmp_path / "loop").symlink_to("loop")
    lock(monkeypatch, tmp_path / "lost+found")
    problems = []
    assert list(visible_files(tmp_path, problems.append)) == [(tmp_path, ["1.png", "loop"])]
    assert list(map(str, problems)) == [
        f"The link {tmp_path}/loop leads nowhere. It is left out.",
        f"The folder {tmp_path}/lost+found cannot be read: Permission denied. It is left out.",
    ]
    with pytest.raises(UserError, match="found cannot be read"):
        list(visible_files(tmp_path, is_required=lambda place: place.name == "lost+found"))
    with pytest.raises(UserError, match="found cannot be read"):
        list(visible_files(tmp_path / "lost+found"))


def test_our_own_output_and_run_folders_are_skipped(tmp_path):
    names = "a/1.png", "a/drawn.png", "out/pictures/2.png", "run/run.json", "run/config.gin"
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/.keras-advrobust-output").write_text("drawn.png\n")
    (tmp_path / "out/.keras-advrobust-output").write_text("pictures\n")
    assert list(visible_files(tmp_path)) == [(tmp_path, []), (tmp_path / "a", ["1.png"])]

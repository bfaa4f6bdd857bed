import pytest

from keras_advrobust.errors import UserError
from keras_advrobust.io.path_finder import PathFinder
from tests.io.locks import lock


def test_the_longest_whole_ending_wins(tmp_path):
    for name in "1.png", "a/1.png", "b/a/1.png", "b/2.png", "c/2.png":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    find = PathFinder(tmp_path).find
    assert find("D:\\B\\A\\1.PNG") == str(tmp_path / "b/a/1.png")
    assert find("/elsewhere/a/1.png") == str(tmp_path / "a/1.png")
    assert find("/elsewhere/1.png") == str(tmp_path / "1.png")
    assert find("a/2.png") is None
    with pytest.raises(UserError, match="could be"):
        find("2.png")


def test_a_mask_is_found_only_by_a_path_that_names_its_folder(tmp_path):
    (tmp_path / "a/lung_masks/b").mkdir(parents=True)
    (tmp_path / "a/lung_masks/b/1.png").touch()
    find = PathFinder(tmp_path).find
    assert [find("1.png"), find("b/1.png")] == [None, None]
    assert find("lung_masks/b/1.png") == str(tmp_path / "a/lung_masks/b/1.png")


def test_the_search_follows_links_and_names_what_it_cannot_read(tmp_path, monkeypatch):
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk/1.png").touch()
    lock(monkeypatch, tmp_path / "set/lost+found")
    for name in "ab":
        (tmp_path / "set" / name).symlink_to(tmp_path / "disk")
    finder = PathFinder(tmp_path / "set")
    assert finder.find("1.png") == str(tmp_path / "set/a/1.png")
    assert "lost+found cannot be read" in str(finder.problems[0])

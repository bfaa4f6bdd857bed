import pytest

from keras_advrobust.errors import UserError
from keras_advrobust.reading.path_finder import PathFinder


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

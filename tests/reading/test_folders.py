from keras_advrobust.reading.images import list_images


def test_links_to_folders_are_followed_but_not_in_circles(tmp_path):
    for name in "set/a/1.png", "set/.hidden/2.png", "set/__MACOSX/3.png", "elsewhere/4.png":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/a/loop").symlink_to(tmp_path / "set")
    assert list_images(tmp_path / "set") == [tmp_path / "set/a/1.png", tmp_path / "set/b/4.png"]

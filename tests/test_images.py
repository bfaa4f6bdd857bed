import numpy as np
import pytest
from PIL import Image, ImageOps

from keras_advrobust.errors import UserError
from keras_advrobust.images import list_images, read_image


@pytest.fixture
def picture():
    return Image.fromarray(np.random.randint(0, 256, (3, 4, 3), np.uint8)).resize((40, 24))


@pytest.mark.parametrize("endian", ["<", ">"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_rotation_matches_pillow(picture, orientation, endian, tmp_path):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({0x010F: "A camera", 0x0112: orientation})
    picture.save(tmp_path / "a.jpg", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")))
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg").numpy().astype(int), expected, atol=1)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "jpg"),
        ("CMYK", "jpg"),
        ("L", "png"),
        ("LA", "png"),
        ("P", "png"),
        ("RGBA", "png"),
        ("RGB", "bmp"),
        ("L", "bmp"),
        ("P", "gif"),
        ("RGB", "webp"),
        ("RGBA", "webp"),
    ],
)
def test_every_format_becomes_rgb(picture, mode, suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    picture = picture.convert(mode)
    if "A" in mode:
        picture.putalpha(200)
    picture.save(path)
    expected = np.asarray(Image.open(path).convert("RGB"))
    np.testing.assert_allclose(read_image(path).numpy().astype(int), expected, atol=1)


@pytest.mark.parametrize("kept", [0, 20, -200])
def test_a_truncated_file_is_named(picture, kept, tmp_path):
    path = tmp_path / "broken.jpg"
    picture.resize((200, 200)).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"broken\.jpg is damaged"):
        read_image(path)


def test_listing_takes_any_case_and_skips_hidden_files(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in "b.JPG", "sub/a.png", "._b.JPG", "notes.txt":
        (tmp_path / name).touch()
    assert list_images(tmp_path) == [tmp_path / "b.JPG", tmp_path / "sub/a.png"]

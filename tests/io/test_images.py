import io
import struct

import cv2
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from keras_advrobust.errors import UserError
from keras_advrobust.io.image_header import read_header
from keras_advrobust.io.images import (
    decode_image,
    explain_rejection,
    list_images,
    read_batch,
    read_image,
)


@pytest.fixture
def picture():
    return Image.fromarray(np.random.randint(0, 256, (3, 4, 3), np.uint8)).resize((40, 24))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The decoder as a SavedModel holds it."""
    module, folder = tf.Module(), str(tmp_path_factory.mktemp("decoder"))
    module.decode = tf.function(decode_image, [tf.TensorSpec([], tf.string)], autograph=False)
    module.shapes = tf.function(
        lambda batch: read_batch(
            batch, lambda item: tf.shape(decode_image(item)), explain_rejection
        ),
        [tf.TensorSpec([None], tf.string)],
        autograph=False,
    )
    tf.saved_model.save(module, folder)
    return tf.saved_model.load(folder)


@pytest.fixture
def assert_read_as(served, tmp_path):
    def check(content, expected):
        (tmp_path / "image").write_bytes(content)
        pixels = read_image(tmp_path / "image").numpy()
        np.testing.assert_allclose(pixels.astype(int), expected, atol=1)
        np.testing.assert_array_equal(served.decode(content), pixels)
        assert read_header(io.BytesIO(content)).size == pixels.shape[:2]

    return check


def encoded(picture, kind, **options):
    content = io.BytesIO()
    picture.save(content, kind, **options)
    return content.getvalue()


def as_pillow_shows(content):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB"))


def rotation(orientation, endian="<"):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({0x010F: "A camera", 0x0112: orientation})
    return exif


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
@pytest.mark.parametrize("endian", ["<", ">"])
def test_exif_rotation_matches_pillow(picture, kind, endian, assert_read_as):
    for orientation in range(10):
        content = encoded(picture, kind, exif=rotation(orientation, endian))
        assert_read_as(content, as_pillow_shows(content))


def test_only_a_real_exif_segment_turns_a_jpeg(picture, assert_read_as):
    turned = encoded(picture, "jpeg", exif=rotation(6))
    late = turned[:2] + (b"\xff\xe5\xff\xff" + bytes(65533)) * 2 + turned[2:]
    assert_read_as(late, as_pillow_shows(turned))
    plain = as_pillow_shows(encoded(picture, "jpeg"))
    assert_read_as(encoded(picture, "jpeg", comment=b"Was: " + rotation(6).tobytes()), plain)
    assert_read_as(encoded(picture, "jpeg", xmp=b'<x tiff:Orientation="6"/>'), plain)
    assert_read_as(encoded(picture, "jpeg", exif=b"Exif\0\0II*\0\xff\xff"), plain)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_have_padding_between_its_segments(picture, progressive, assert_read_as):
    content = encoded(picture, "jpeg", progressive=progressive)
    assert_read_as(content.replace(b"\xff\xdb", b"\xff\xff\xff\xdb", 1), as_pillow_shows(content))


def test_a_jpeg_may_have_a_truncated_metadata_segment(picture, assert_read_as):
    content = encoded(picture, "jpeg", exif=rotation(6))
    assert_read_as(content[:2] + b"\xff\xee\0\x07Adobe" + content[2:], as_pillow_shows(content))


def test_real_photos_have_the_sizes_that_pillow_gives(shared):
    paths = sorted((shared / "data/detection").rglob("*.jpg"))
    assert len(paths) > 600
    for path in paths:
        with path.open("rb") as content, Image.open(path) as image:
            assert read_header(content).stored_size == image.size[::-1]


def test_a_bmp_may_be_padded_or_start_at_the_top(picture, assert_read_as):
    content = encoded(picture, "bmp")
    assert_read_as(content + bytes(2), picture)
    assert_read_as(content[:22] + struct.pack("<i", -24) + content[26:], np.asarray(picture)[::-1])


def sixteen_bit_png(picture, step):
    return cv2.imencode(".png", np.asarray(picture, np.uint16)[..., ::-1] * step)[1].tobytes()


@pytest.mark.parametrize("step", [256, 257])
def test_a_full_scale_sixteen_bit_png_keeps_its_look(picture, step, assert_read_as):
    assert_read_as(sixteen_bit_png(picture, step), picture)


def claiming_many_pixels(picture, kind, lossless=False, **options):
    """A small file whose header gives a size of 16000×16000."""
    content = bytearray(encoded(picture, kind, lossless=lossless, **options))
    side = 16000
    start, size = {
        "jpeg": (content.find(b"\xff\xc0") + 5, struct.pack(">HH", side, side)),
        "png": (16, struct.pack(">II", side, side)),
        "bmp": (18, struct.pack("<II", side, side)),
        "gif": (6, struct.pack("<HH", side, side)),
        "webp": (26, struct.pack("<HH", side, side)),
    }[kind]
    if lossless:
        start, size = 21, struct.pack("<I", side + (side << 14))
    elif options:
        start, size = 24, side.to_bytes(3, "little") * 2
    content[start : start + len(size)] = size
    return bytes(content)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *[
            (lambda p, kind=kind: claiming_many_pixels(p, kind), "over 150,000,000 pixels")
            for kind in ("jpeg", "png", "bmp", "gif", "webp")
        ],
        (lambda p: claiming_many_pixels(p, "webp", lossless=True), "over 150,000,000 pixels"),
        (lambda p: claiming_many_pixels(p, "webp", exif=rotation(1)), "over 150,000,000 pixels"),
        (lambda p: encoded(p, "webp", save_all=True, append_images=[p.rotate(9)]), "animated"),
        (lambda p: encoded(p.convert("1"), "bmp"), "1, 4 or 16 bits"),
        (lambda p: sixteen_bit_png(p, 16), "all but black"),
        (lambda p: encoded(p, "tiff"), "not a JPEG"),
        (lambda p: b"", "is damaged"),
        *[
            (lambda p, kind=kind: encoded(p, kind)[:-40], "is damaged")
            for kind in ("jpeg", "png", "bmp", "webp")
        ],
        (lambda p: encoded(p, "jpeg")[:20], "is damaged"),
        (lambda p: encoded(p, "gif")[:20], "is damaged"),
        (lambda p: sixteen_bit_png(p, 257)[:-200], "is damaged"),
    ],
)
def test_prediction_and_serving_refuse_alike(picture, make, message, served, tmp_path):
    (tmp_path / "image").write_bytes(make(picture))
    with pytest.raises(UserError, match=message):
        read_image(tmp_path / "image")
    _, errors = served.shapes([encoded(picture, "png"), make(picture)])
    assert errors[0] == b""
    assert message in errors[1].numpy().decode()


@pytest.mark.parametrize("widths", [[], [0], [0, 0], [3], [0, 3, 4, 0, 0, 5, *range(20)]])
def test_each_image_of_a_request_keeps_its_row(picture, served, widths):
    """A width of 0 stands for a bad file."""
    files = [encoded(picture.resize((width, 2)), "png") if width else b"text" for width in widths]
    shapes, errors = served.shapes(tf.constant(files, tf.string))
    assert [bool(error) for error in errors.numpy()] == [not width for width in widths]
    assert shapes.numpy().tolist() == [[2, width, 3] if width else [1, 1, 1] for width in widths]


def test_the_header_alone_shows_too_many_pixels(picture):
    with pytest.raises(UserError, match="over 150,000,000 pixels"):
        read_header(io.BytesIO(claiming_many_pixels(picture, "jpeg")))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("L", "jpeg"),
        ("CMYK", "jpeg"),
        ("L", "png"),
        ("LA", "png"),
        ("P", "png"),
        ("RGBA", "png"),
        ("RGB", "bmp"),
        ("L", "bmp"),
        ("P", "bmp"),
        ("RGBA", "bmp"),
        ("P", "gif"),
        ("RGB", "webp"),
        ("RGBA", "webp"),
    ],
)
def test_every_format_becomes_rgb(picture, mode, kind, assert_read_as):
    picture = picture.convert(mode)
    if "A" in mode:
        picture.putalpha(200)
    content = encoded(picture, kind)
    assert_read_as(content, as_pillow_shows(content))


@pytest.mark.parametrize("kept", [0, 20, -200])
def test_a_truncated_file_is_reported(picture, kept, tmp_path):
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

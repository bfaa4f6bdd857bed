import json

import cv2
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from keras_advrobust.classification.data.loading import fit_encoding, load_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.errors import UserError
from tests.classification.data import writers

NATIVE = Preprocessing(32)
HOUNSFIELD = writers.scan(shape=(32, 32)).astype(int)
LUNG = np.interp(HOUNSFIELD, (-1350, 150), (0, 1))
FULL_SCALE = np.random.default_rng(0).integers(0, 65536, (32, 32), np.uint16)


def assert_grey(images, expected):
    assert images.dtype == np.float32
    np.testing.assert_allclose(images, np.stack([expected] * 3, -1)[None], atol=1e-6)


@pytest.mark.parametrize(
    ("window", "ends"),
    [("lung", (-1350, 150)), ("Mediastinal", (-160, 240)), ("-5, 10", (-10, 0)), ([0, 2], (-1, 1))],
)
def test_windows(window, ends):
    image = NATIVE.with_window(window).from_hounsfield(HOUNSFIELD)
    assert_grey(image.numpy()[None], np.interp(HOUNSFIELD, ends, (0, 1)))


@given(st.integers(1, 60), st.integers(1, 60))
def test_resizing_matches_pillow(height, width):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width), np.uint8)
    expected = Image.fromarray(pixels / np.float32(255)).resize((20, 12), Image.BILINEAR)
    image = Preprocessing((12, 20)).from_pixels(pixels[..., None])
    np.testing.assert_allclose(image, np.stack([expected] * 3, -1), atol=1e-5)


def test_json_round_trip():
    preprocessing = Preprocessing((64, 96), (30, 80), (0.1, 0.9), 5, hounsfield_offset=1024)
    assert Preprocessing(**json.loads(json.dumps(vars(preprocessing)))) == preprocessing


@pytest.mark.parametrize(
    "setting",
    [{"window": "bone"}, {"window": (0, 0)}, {"image_size": 0}, {"slice_range": (30, 70)}],
)
def test_bad_settings_are_reported(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        Preprocessing(**setting)


def test_slice_selection():
    assert Preprocessing().select_slices(10).tolist() == [3, 4, 5, 6]
    assert Preprocessing().select_slices(2).tolist() == [1]
    assert Preprocessing(slice_range=(0, 1), max_slices=3).select_slices(9).tolist() == [1, 4, 7]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (FULL_SCALE, FULL_SCALE / 65535),
        (HOUNSFIELD + 32768, LUNG),
        (HOUNSFIELD, LUNG),
        (FULL_SCALE >> 4, (FULL_SCALE >> 4) / 4095),
    ],
    ids=["full", "offset", "wrapped", "12-bit"],
)
def test_sixteen_bits_are_inferred_and_reported_or_refused(tmp_path, suffix, stored, expected):
    path = writers.write_image(tmp_path / f"slice{suffix}", stored.astype(np.uint16))
    preprocessing, problems = fit_encoding(NATIVE, [path])
    assert_grey(load_input(path, preprocessing), expected)
    assert len(problems) == (stored is not FULL_SCALE)
    if problems:
        with pytest.raises(UserError, match=r"slice.*white_level"):
            load_input(path, NATIVE)


def test_a_given_offset_is_kept(tmp_path):
    path = writers.write_image(tmp_path / "slice.png", (HOUNSFIELD + 1024).astype(np.uint16))
    preprocessing, _ = fit_encoding(Preprocessing(32, hounsfield_offset=1024), [path])
    assert_grey(load_input(path, preprocessing), LUNG)


@pytest.mark.parametrize("setting", [{"white_level": 4095}, {"hounsfield_offset": 1024}])
def test_another_encoding_than_the_models_is_refused(setting):
    with pytest.raises(tf.errors.InvalidArgumentError, match="blank or washed out"):
        Preprocessing(32, **setting).from_sixteen_bit(tf.constant(FULL_SCALE[..., None]))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (writers.texture(0), writers.texture(0) / 255),
        (HOUNSFIELD.astype(np.int16), LUNG),
        (HOUNSFIELD.astype(np.float32), LUNG),
        (LUNG.astype(np.float32), LUNG),
    ],
)
def test_tiff_number_types(tmp_path, stored, expected):
    assert_grey(load_input(writers.write_image(tmp_path / "a.tiff", stored), NATIVE), expected)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_colour_keeps_its_order_and_sixteen_bits(tmp_path, suffix):
    rgb = np.stack([FULL_SCALE, FULL_SCALE.T, ~FULL_SCALE], -1)
    cv2.imwrite(tmp_path / f"a{suffix}", rgb[..., ::-1])
    np.testing.assert_allclose(
        load_input(tmp_path / f"a{suffix}", NATIVE)[0], rgb / 65535, atol=1e-6
    )


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.docx"])
@pytest.mark.parametrize("content", [b"", b"not an image"])
def test_a_damaged_image_is_reported(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        load_input(tmp_path / name, NATIVE)


def test_a_tiff_stack_is_refused(tmp_path):
    more = [Image.fromarray(writers.texture(1))]
    path = writers.write_image(tmp_path / "a.tif", writers.texture(0), append_images=more)
    with pytest.raises(UserError, match="several pages"):
        load_input(path, NATIVE)


def test_a_saved_model_reads_bytes_as_files_are_read_or_refuses(tmp_path):
    module = tf.Module()
    module.read = tf.function(NATIVE.from_bytes, input_signature=[tf.TensorSpec([], tf.string)])
    tf.saved_model.save(module, tmp_path / "saved")
    assert b"PyFunc" not in (tmp_path / "saved/saved_model.pb").read_bytes()
    saved = tf.saved_model.load(tmp_path / "saved")
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = writers.write_image(tmp_path / "turned.jpg", writers.texture(0), exif=exif)
    deep = writers.write_image(tmp_path / "deep.png", FULL_SCALE)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(turned))) / 255
    for path, expected in [(turned, upright), (deep, FULL_SCALE / 65535)]:
        assert_grey(saved.read(path.read_bytes()).numpy()[None], expected)
        assert_grey(load_input(path, NATIVE), expected)
    for name in ("dark.png", "dark.tif"):
        with pytest.raises(tf.errors.InvalidArgumentError):
            saved.read(writers.write_image(tmp_path / name, FULL_SCALE >> 4).read_bytes())


def test_real_slices_of_any_size_and_mode_match_pillow(shared):
    paths = list((shared / "data/ct/sars_cov2_originals").glob("*/*.png"))
    assert len(paths) == 15
    for path in paths:
        red = Image.open(path).getchannel("R").convert("F").resize((32, 32), Image.BILINEAR)
        np.testing.assert_allclose(
            load_input(path, NATIVE)[0, ..., 0], np.divide(red, 255), atol=1e-5
        )

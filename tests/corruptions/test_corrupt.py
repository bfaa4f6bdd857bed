import itertools
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_advrobust.corruptions import (
    NAMES,
    SEVERITIES,
    blur,
    corrupt,
    digital,
    pixels,
    require,
    weather,
)
from keras_advrobust.errors import UserError
from tests.corruptions.make_peer_outputs import DETERMINISTIC, EVERY_NAME, SMALL, scene

SIDES = st.integers(1, 5) | st.integers(1, 300)


@given(SIDES, SIDES, st.sampled_from([(), (1,), (3,)]), st.sampled_from(SEVERITIES))
def test_any_image_gives_a_new_one_of_its_shape(height, width, channels, severity):
    image = np.random.default_rng(0).integers(0, 256, (height, width, *channels), np.uint8)
    image.flags.writeable = False
    for name in EVERY_NAME:
        result = corrupt(image, name, severity)
        assert (result.shape, result.dtype) == (image.shape, np.uint8)
        assert result.flags.writeable
        assert not np.shares_memory(result, image)


@pytest.mark.parametrize("shape", [(2, 70_000), (70_000, 2, 3)])
@pytest.mark.parametrize("name", EVERY_NAME)
def test_a_long_thin_image_needs_little_memory(name, shape):
    tracemalloc.start()
    result = corrupt(np.full(shape, 100, np.uint8), name, 5)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.shape == shape
    assert peak < 128e6


@pytest.mark.parametrize("name", ["elastic_transform", "jpeg_compression"])
def test_tiles_leave_no_seam(name, monkeypatch):
    image = scene(300, 420)
    whole = corrupt(image, name, 5)
    monkeypatch.setattr(digital, "_LONGEST_SIDE", 150)
    monkeypatch.setattr(digital, "_OVERLAP", 32)
    errors = np.abs(corrupt(image, name, 5).astype(int) - whole)
    assert errors.max() <= 1


@pytest.mark.parametrize("severity", [1, 5])
@pytest.mark.parametrize("name", EVERY_NAME)
def test_bands_save_memory_and_leave_no_seam(name, severity, monkeypatch):
    image = scene(903, 301)
    whole = corrupt(image, name, severity)
    monkeypatch.setattr(pixels, "_BAND_PIXELS", 10_000, raising=False)
    tracemalloc.start()
    banded = corrupt(image, name, severity)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak / (903 * 301) < 25
    # Elastic shifts are added to row numbers, which round differently within a band.
    assert np.abs(banded.astype(int) - whole).max() <= (name == "elastic_transform")


@pytest.mark.parametrize("name", [n for n in EVERY_NAME if not n.endswith(("noise", "saturate"))])
def test_grey_is_corrupted_as_its_rgb_form_is(name):
    grey = SMALL[..., 1] // 2
    as_rgb = corrupt(np.dstack([grey] * 3), name, 3) @ [0.299, 0.587, 0.114]
    assert np.abs(corrupt(grey, name, 3) - as_rgb).mean() < 0.5


@pytest.mark.parametrize("name", [name for name in EVERY_NAME if name.endswith("noise")])
def test_grey_gets_the_noise_of_one_channel(name):
    grey = np.full((200, 200), 100, np.uint8)
    one_channel = corrupt(np.dstack([grey] * 3), name, 3)[..., 0]
    assert corrupt(grey, name, 3).std() == pytest.approx(one_channel.std(), rel=0.03)


@pytest.mark.parametrize("name", EVERY_NAME)
def test_the_result_depends_only_on_the_seed(name):
    first = corrupt(SMALL, name, 3, seed=(7, 1))
    np.random.seed(1)
    np.testing.assert_array_equal(corrupt(np.asfortranarray(SMALL), name, 3, seed=[7, 1]), first)
    assert np.random.random() == np.random.RandomState(1).random()
    assert np.array_equal(corrupt(SMALL, name, 3, seed=(7, 2)), first) == (name in DETERMINISTIC)


def test_saturate_leaves_grey_as_it_is():
    np.testing.assert_array_equal(corrupt(SMALL[..., 1], "saturate", 5), SMALL[..., 1])


def test_threads_give_the_same_images():
    image = scene(120, 160)
    calls = list(itertools.product(NAMES, SEVERITIES, range(2)))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: corrupt(image, *call), calls))
    for call, result in zip(calls, results, strict=True):
        np.testing.assert_array_equal(result, corrupt(image, *call))


@pytest.mark.parametrize("reach", [1, 2, 4])
def test_glass_blur_shuffles_as_a_loop_over_pixels_does(reach):
    height, width = 30, 37
    inside = height - 2 * reach, width - 2 * reach
    choices = np.random.default_rng(0).integers(4 * reach**2, size=inside, dtype=np.uint16)
    expected = np.arange(height * width).reshape(height, width)
    for row in range(height - reach, reach, -1):
        for column in range(width - reach, reach, -1):
            down, right = divmod(int(choices[row - reach - 1, column - reach - 1]), 2 * reach)
            expected[row, column] = expected[row + down - reach, column + right - reach]
    sources = blur._shuffle_pixels(height, width, reach, np.random.default_rng(0))
    np.testing.assert_array_equal(sources, expected.ravel())


@pytest.mark.parametrize("shape", [(64, 64), (33, 7), (1, 50)])
def test_fog_made_for_a_corner_is_that_corner_of_the_whole_map(shape, monkeypatch):
    class NoiseOnCoarseLevels:
        def __init__(self):
            self.calls, self.generator = 0, np.random.default_rng(0)

        def random(self, size, dtype):
            self.calls += 1
            return self.generator.random(size, dtype) if self.calls <= 9 else dtype(0.5)

    whole = weather._plasma_fractal(64, 64, 1.4, NoiseOnCoarseLevels())
    monkeypatch.setattr(weather, "_WHOLE_MAP_LEVELS", 3)
    corner = weather._plasma_fractal(*shape, 1.4, NoiseOnCoarseLevels())
    np.testing.assert_allclose(corner, whole[: shape[0], : shape[1]], atol=1e-6)


@pytest.mark.parametrize(
    ("image", "name", "severity", "message"),
    [
        (SMALL, "Gausian_noise", 1, "Did you mean gaussian_noise"),
        (SMALL, "xyz", 1, "Choose from gaussian_noise, shot_noise"),
        (SMALL, "fog", 0, "severity is 1, 2, 3, 4 or 5, not 0"),
        (SMALL / 255, "fog", 1, r"not float64 \[42, 53, 3\]"),
        (SMALL[None], "fog", 1, "must be uint8"),
        (SMALL[..., :2], "fog", 1, "must be uint8"),
        (SMALL[:0], "fog", 1, "must be uint8"),
    ],
)
def test_bad_arguments_are_named(image, name, severity, message):
    with pytest.raises(UserError, match=message):
        corrupt(image, name, severity)


def test_require_names_what_is_missing(monkeypatch):
    require(NAMES)
    with pytest.raises(UserError, match="Did you mean pixelate"):
        require(["fog", "pixellate"])
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    require(name for name in NAMES if name != "frost")
    with pytest.raises(UserError, match=r"pip install --no-deps imagecorruptions-imaug$"):
        require(NAMES)


def test_frost_imports_neither_its_package_nor_tensorflow():
    script = (
        "import sys, numpy; from keras_advrobust.corruptions import corrupt; "
        "corrupt(numpy.zeros((8, 8), 'uint8'), 'frost', 1); "
        "assert not {'imagecorruptions', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

"""Class names in pictures."""

import unicodedata

import numpy as np
import pytest

from keras_advrobust.classification.drawing import draw_grid
from keras_advrobust.detection.drawing import draw_detections


def detection(name):
    box = {"box": [40, 10, 70, 90], "class_id": 1, "class_name": name}
    return np.asarray(draw_detections(np.zeros((80, 200, 3), np.uint8), [box]))


def ct_panel(name):
    return np.asarray(draw_grid([[(name, np.zeros((4, 4, 3)))]]))


@pytest.mark.parametrize("draw", [detection, ct_panel])
@pytest.mark.parametrize(
    "letters",
    ["öü", "жы", "λξ", "猫狗", "肺们", "ねコ", "개닭", "אב", "بس", "กม", "कम", "աբ", "აბ"],
)
def test_each_letter_has_a_shape_of_its_own(draw, letters):
    """A font draws all the letters that it lacks as the same box."""
    for prefix in "", "ж猫 ":
        first, second = (draw(prefix + letter) for letter in letters)
        assert not np.array_equal(first, second)
        assert not np.array_equal(first, draw(prefix + ascii(letters[0])[1:-1]))


@pytest.mark.parametrize("draw", [detection, ct_panel])
def test_other_spellings_and_letters_that_no_font_has(draw):
    np.testing.assert_array_equal(draw(unicodedata.normalize("NFD", "ö개")), draw("ö개"))
    np.testing.assert_array_equal(draw("\u1200"), draw(r"\u1200"))
    np.testing.assert_array_equal(draw("\udcf6"), draw(r"\udcf6"))  # from a Latin-1 folder name
    assert not np.array_equal(draw(""), draw("a"))

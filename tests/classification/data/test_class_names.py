import pytest

from keras_advrobust.classification.data.class_names import make_class_names, match_classes
from keras_advrobust.errors import UserError


def test_spellings_are_one_class_and_reported():
    names, problems = make_class_names(["non-COVID", "non-COVID", "non_covid", "COVID"])
    assert names == ["COVID", "non-COVID"]
    assert "non-COVID, non_covid" in str(problems[0])


def test_signs_and_numbers_stay_apart_in_natural_order():
    names = ["1", "1.5", "2", "15", "-1", "<25", ">25", "HER2", "HER2+", "HER2-"]
    assert make_class_names(reversed(names)) == (names, [])
    assert match_classes(["her2-"], names) == {"her2-": "HER2-"}


def test_a_merged_class_matches_its_parts():
    names, _ = make_class_names(["CT-0", "CT-3", "CT-4"], [("ct4", "CT-3")])
    assert names == ["CT-0", "CT-3 + CT-4"]
    assert match_classes(["CT_4"], names) == {"CT_4": "CT-3 + CT-4"}


def test_unknown_names_are_refused():
    with pytest.raises(UserError, match=r"labels 0 are not among.*COVID, normal"):
        match_classes(["0", "covid"], ["COVID", "normal"])
    with pytest.raises(UserError, match="Cannot merge"):
        make_class_names(["a", "b"], [("a", "c")])

"""Each signature carries an example input that it accepts."""

import pytest

from keras_advrobust.detection import Detector
from tests.evaluation.toys import SIZE, Patches, brightness_model


@pytest.mark.parametrize(
    ("make", "name", "low", "high"),
    [
        (lambda: Detector(Patches(1), {0: "a"}, SIZE), "raw", 0, 1),
        (lambda: Detector(Patches(1), {0: "a"}, SIZE), "pixels", 0, 255),
        (brightness_model, "hounsfield", -1000, 1000),
    ],
)
def test_an_example_spans_its_signature_s_range(make, name, low, high):
    signature = make().signatures()[name]
    example, margin = signature.example.numpy(), (high - low) / 10
    assert signature.spec.is_compatible_with(signature.example)
    assert low <= example.min() < low + margin
    assert high - margin < example.max() <= high
    assert set(signature.compared_outputs) <= set(signature.function(signature.example))

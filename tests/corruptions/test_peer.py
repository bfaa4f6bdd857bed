import numpy as np
import pytest

from keras_advrobust.corruptions import SEVERITIES, corrupt
from tests.corruptions import make_peer_outputs as peer

OUTPUTS = dict(np.load(peer.OUTPUTS))

pytestmark = pytest.mark.parametrize("severity", SEVERITIES)


def errors_against_peer(name, severity):
    expected = OUTPUTS[f"{name}/pixels"][severity - 1]
    return np.abs(corrupt(peer.SMALL, name, severity).astype(int) - expected)


@pytest.mark.parametrize("name", peer.DETERMINISTIC)
def test_deterministic_corruptions_match(name, severity):
    errors = errors_against_peer(name, severity)
    assert errors.mean() < 0.25
    assert errors.max() <= 1


def test_motion_blur_matches_at_the_same_angle(severity, monkeypatch):
    monkeypatch.setattr(np.random, "default_rng", np.random.RandomState)
    assert errors_against_peer("motion_blur", severity).max() <= 1


@pytest.mark.parametrize("name", peer.RANDOM)
def test_random_corruptions_are_within_the_spread_over_seeds(name, severity):
    expected_mean, expected_spread = OUTPUTS[f"{name}/statistics"][severity - 1]
    mean, spread = peer.statistics_over_seeds(corrupt, name, severity)
    np.testing.assert_array_less(np.abs(mean - expected_mean), expected_spread)
    np.testing.assert_array_less(np.abs(np.log(spread / expected_spread)), np.log(1.5))

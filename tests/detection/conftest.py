import pytest

from tests.detection.small_training import make_toy_batch


@pytest.fixture
def toy_batch():
    return make_toy_batch()

import pytest

from torchtpu.planning import known_values


@pytest.fixture(autouse=True)
def _integers_go_to_the_device():
    """These tests are of the lowerings, and their tensors are small."""
    with known_values.switched(False):
        yield

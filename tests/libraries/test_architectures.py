"""A slice of `make sweep-models`."""

import pytest

from sweeps.models.checking import MODES, check

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("how", MODES)
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_moe", "gemma4"])
def test_outputs_gradients_and_tokens_are_the_cpus(name, how):
    check(name, how)

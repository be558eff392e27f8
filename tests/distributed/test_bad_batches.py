"""A bad label on one rank."""

import functools

import pytest

from tests.distributed.ranks.launcher import failures_of, scenarios_of

failures = functools.cache(lambda: failures_of("bad_batches", 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", scenarios_of("bad_batches"))
def test_every_rank_skips_the_step(name):
    assert failures()[name] == ""

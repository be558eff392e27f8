import jax
import jax.numpy as jnp
import numpy as np
import pytest

from torchtpu.graph.tidying import tidied


def names_in(function, *arguments):
    return [each.primitive.name for each in jax.make_jaxpr(tidied(function))(*arguments).eqns]


def test_seams_vanish():
    def function(x):
        there = x.reshape(6, 4).reshape(24)[None].reshape(2, 3, 4)
        return [jnp.sin(there.transpose(1, 2, 0).transpose(2, 0, 1))]

    assert names_in(function, jnp.ones((2, 3, 4))) == ["sin"]


def test_constants_that_only_compare_equal_stay_apart():
    def function(x):
        return [jnp.full(3, zero, x.dtype) for zero in (0.0, -0.0, 0.0)]

    assert names_in(function, jnp.ones(3)) == ["broadcast_in_dim"] * 2
    assert [np.signbit(x[0]) for x in tidied(function)(jnp.ones(3))] == [False, True, False]


@pytest.mark.parametrize("seed", range(8))
def test_any_rearrangement_keeps_its_values(seed):
    def function(x):
        random, results = np.random.default_rng(seed), []
        for _ in range(12):
            choices = [
                x.transpose(random.permutation(x.ndim)),
                x.reshape(random.permutation([2, 3, 4])),
                x.reshape(-1, 4),
                x[None],
                x.squeeze(),
            ]
            results.append(x := choices[random.integers(len(choices))])
        return results

    x = jnp.arange(24.0).reshape(2, 3, 4)
    for ours, expected in zip(tidied(function)(x), function(x), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)

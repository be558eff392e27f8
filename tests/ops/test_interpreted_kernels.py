"""Our kernels in Pallas's TPU interpreter, with NaN-filled memory, bounds and race checks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tests.helpers import assert_same
from tests.ops.test_built_in_kernels import by_groups
from torchtpu.ops import grouped_matmul


def interpreted(function, *tensors):
    """On two cores, as a v5p has."""
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call

    options = pltpu.InterpretParams(
        detect_races=True,
        uninitialized_memory="nan",
        out_of_bounds_reads="raise",
        num_cores_or_threads=2,
    )
    try:
        with pltpu.force_tpu_interpret_mode(options):
            results = jax.jit(function)(*(jnp.asarray(x.detach().numpy()) for x in tensors))
        results = jax.tree.map(lambda x: torch.tensor(np.asarray(x, np.float32)), results)
        races = interpret_pallas_call.races  # None if no kernel has run.
        assert not (races and races.races_found), "a race"
        return results
    finally:
        pltpu.reset_tpu_interpret_mode_state()


@pytest.mark.parametrize(
    ("width", "outputs", "ends"),
    [
        (128, 128, [0, 3, 3, 136, 139]),
        (600, 600, [0, 3, 3, 136, 139]),
        (2100, 130, [0, 3, 3, 136, 139]),
        (128, 128, [0] * 4 + [1]),
    ],
)
def test_megablox(width, outputs, ends):
    x, matrices = torch.randn(141, width), torch.randn(5, outputs, width)
    ends = torch.tensor(ends, dtype=torch.int32)
    options = {"precision": jax.lax.Precision.HIGHEST, "dtype": "float32"}
    kernel = functools.partial(grouped_matmul._on_tpu, axis=1, **options)
    expected = by_groups(x, matrices.mT, ends)
    assert_same(interpreted(kernel, x, matrices, ends), expected, rtol=1e-3, atol=1e-3)


def adds_to_its_output(x, y):
    y[...] += x[...]


def reads_past_its_block(x, y):
    y[...] = x[pl.ds(4 + pl.program_id(0), 8)]


def copies(x, y):
    y[...] = x[...]


@pytest.mark.parametrize(
    ("body", "order", "words"),
    [
        (adds_to_its_output, "arbitrary", "nan"),
        (reads_past_its_block, "arbitrary", "(?i)out-of-bounds"),
        (copies, "parallel", "a race|RACE DETECTED"),  # From jax 0.12 the interpreter raises.
    ],
)
def test_the_interpreter_finds_a_planted_fault(body, order, words):
    def kernel(x):
        options = pltpu.CompilerParams(dimension_semantics=[order])
        result = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(body, result, grid=(2,), compiler_params=options)(x)

    with pytest.raises(Exception, match=words):
        assert_same(interpreted(kernel, torch.ones(8, 128)), torch.ones(8, 128))

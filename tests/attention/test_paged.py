"""Paged keys: in plain XLA, in the TPU's kernel, and what each reads."""

import math

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel
from torch.nn.attention.varlen import varlen_attn, varlen_attn_out

import torchtpu
from sweeps.padded import poisoned
from sweeps.tpu import launches_of, refusals_among, text_of
from tests.attention.test_packed import attend, one_by_one, packing, paged
from tests.helpers import assert_same, to
from tests.ops.test_interpreted_kernels import interpreted
from torchtpu.ops.attention import ragged
from torchtpu.ops.attention.sequences import Sequences
from torchtpu.runtime.chips import CHIPS

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
CAUSAL = (-1, 0)


def in_one_pool(keys, values):
    pool = torch.stack([keys, values], 3).flatten(2, 3).to("tpu")
    return pool[:, :, 0::2], pool[:, :, 1::2]


def both_ways(lengths, key_lengths, window, layout=in_one_pool):
    query, key, value, queries, keys = inputs = packing(lengths, key_lengths)
    *pools, table = paged(key, value, key_lengths, page_size=16, pages_each=20)
    options = to("tpu", {"block_table": table, "seqused_k": keys.diff(), "window_size": window})
    actual = attend(query.to("tpu"), *layout(*pools), queries.to("tpu"), None, **options)
    return actual, one_by_one(*inputs, window)


@pytest.mark.parametrize("window", [CAUSAL, (70, 0), (-1, -1), (3, 5)], ids=str)
@pytest.mark.parametrize("layout", [in_one_pool, lambda *pools: to("tpu", pools)])
def test_sequences_that_decode_beside_long_ones(window, layout):
    lengths = [1, 150, 0, 1, 1, 2, *[1] * 9, 4]
    key_lengths = [300, 190, 5, 1, 64, 65, *range(60, 69), 2]
    assert_same(*both_ways(lengths, key_lengths, window, layout=layout), **CLOSE)


def test_views_that_only_look_as_if_they_alternate():
    def in_two_pools(keys, values):
        return in_one_pool(keys, keys)[0], in_one_pool(values, values)[1]

    assert_same(*both_ways([1, 3], [9, 20], CAUSAL, layout=in_two_pools), **CLOSE)


def test_one_pool_into_a_given_tensor():
    query, key, value, queries, keys = inputs = packing([2, 1], [9, 20])
    *pools, table = paged(key, value, [9, 20])
    options = to("tpu", {"block_table": table, "seqused_k": keys.diff(), "window_size": CAUSAL})
    out, given = torch.empty_like(query, device="tpu"), (query.to("tpu"), *in_one_pool(*pools))
    varlen_attn_out(out, *given, queries.to("tpu"), None, 2, 20, enable_gqa=True, **options)
    assert_same(out, one_by_one(*inputs, CAUSAL)[0], **CLOSE)


@pytest.mark.parametrize("layout", [in_one_pool, lambda *pools: to("tpu", pools)])
def test_numbers_of_tokens_that_vary(layout):
    with poisoned():
        for last in (3, 5, 6, 9):
            assert_same(*both_ways([1, 2, last], [9, 20, 30], CAUSAL, layout=layout), **CLOSE)


class Loaded:
    """The interpreter cannot reshape a buffer or change its type, so this does it to a copy."""

    def __init__(self, array):
        self._array, self.dtype = array, array.dtype

    def reshape(self, *shape):
        return Loaded(self._array.reshape(shape))

    def bitcast(self, dtype):
        return Loaded(pltpu.bitcast(self._array, dtype))

    def __getitem__(self, key):
        return self._array[key]


@pytest.fixture
def interpretable(monkeypatch):
    wait = kernel.MultiPageAsyncCopyDescriptor.wait
    monkeypatch.setattr(kernel.MultiPageAsyncCopyDescriptor, "wait", lambda x: Loaded(wait(x)[...]))
    # It takes a masked store to a block that is not square for one that is out of bounds.
    monkeypatch.setattr(
        kernel.pltpu, "store", lambda ref, x, mask: ref.set(jnp.where(mask, x, ref[...]))
    )
    # Our primitive drops the interpreter's effects, and 64-bit types are off here anyway.
    monkeypatch.setattr(ragged, "without_64_bits", lambda function, call: function(call))


def assert_right_in_the_interpreter(
    inputs, window, dtype=jnp.float32, tolerance=1e-4, expected=None
):
    query, key, value, queries, keys = inputs
    *pools, table = paged(key, value, keys.diff().tolist(), page_size=16, pages_each=6)

    def run(query, pool, table, boundaries, lengths):
        ranges = Sequences.of(len(query), boundaries, lengths * 0, lengths).ranges(*window)
        given = query.astype(dtype), (pool.astype(dtype),), table, boundaries[:-1]
        rest = lengths, *ranges, jnp.float32(0.1), jax.lax.Precision.DEFAULT
        call = ragged.Paged(*given, jnp.diff(boundaries), *rest)
        return ragged._on_tpu(call, scale=0.1, window=window[0] + 1 or None)[0]

    longer = F.pad(query, (0, 0, 0, 0, 0, 3), value=math.nan)
    actual = interpreted(
        run, longer, torch.stack(pools, 3).flatten(2, 3), table, queries, keys.diff()
    )
    expected = one_by_one(*inputs, window, 0.1)[0] if expected is None else expected
    assert_same(actual, F.pad(expected, (0, 0, 0, 0, 0, 3)), rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "dtype", "tolerance"),
    [(CAUSAL, jnp.float32, 1e-4), ((20, 0), jnp.float32, 1e-4), (CAUSAL, jnp.bfloat16, 3e-2)],
)
def test_the_kernel_in_the_tpu_interpreter(window, dtype, tolerance, monkeypatch, interpretable):
    """Plain XLA is spoiled, so that it cannot stand in."""
    monkeypatch.setattr(ragged.paged, "in_tiles", lambda call: [call.query * math.nan] * 2)
    inputs = packing([1, 0, 5, 1, 35], [70, 3, 5, 1, 50], 128)
    assert_right_in_the_interpreter(inputs, window, dtype, tolerance)


@pytest.mark.slow
def test_what_the_kernel_would_get_wrong(interpretable):
    assert_right_in_the_interpreter(packing([6, 1], [4, 9], 128), CAUSAL)
    inputs = packing([6, 1], [9, 4], 128)
    expected = one_by_one(*inputs, CAUSAL, 0.1)[0]
    inputs[2][8, 0, 0] = expected[5, :2, 0] = math.nan
    assert_right_in_the_interpreter(inputs, CAUSAL, expected=expected)


def decode(pool):
    query = pool.new_zeros(16, 2 * pool.size(2), 128)
    table, ends, lengths = to("tpu", [torch.zeros(16, 32), torch.arange(17), torch.ones(16)])
    options = {"block_table": table.int(), "seqused_k": lengths.int(), "window_size": CAUSAL}
    pool.flatten(0, 1).index_copy_(0, ends[:16], query[:, : pool.size(2)])
    views = pool[:, :, 0::2], pool[:, :, 1::2]
    return varlen_attn(query, *views, ends.int(), None, 1, 9, enable_gqa=True, **options)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("dtype", "heads"), [(torch.bfloat16, 16), (torch.float32, 2)], ids=str)
def test_each_chip_gets_the_kernel(chip, dtype, heads):
    pool = torch.zeros(4, 256, heads, 128, dtype=dtype, device="tpu")
    launched = launches_of(lambda: decode(pool), chip)
    assert any("ragged_paged_attention" in text_of(each) for each in launched)
    assert not refusals_among(launched)


def test_a_pool_of_over_2_to_the_31_elements_is_never_copied():
    pool = torch.empty(20000, 256, 16, 128, dtype=torch.bfloat16, device="meta")
    parts = torchtpu.estimate(decode, pool).breakdown
    assert parts["temporaries"] + parts["activations and gradients"] < pool.nbytes / 1000

"""A NaN or an Inf reaches what the formula gives it in its own sequence, and nothing else."""

import functools
import itertools
import math

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.attention.formula import CLOSE, plain
from tests.attention.test_packed import (
    attend,
    attend_jagged,
    one_by_one,
    packing,
    paged,
)
from tests.helpers import assert_same, to

GRAD, QUERY, KEY, VALUE = range(4)
# Which array gets which number.
FAULTS = [
    *((array, math.nan) for array in (GRAD, QUERY, KEY, VALUE)),
    *itertools.product((GRAD, VALUE), (math.inf, -math.inf)),
]
# What these do to their own sequence depends on the order of work. The last two overflow.
OTHER_FAULTS = [(QUERY, math.inf), (KEY, -math.inf), (GRAD, 3e38), (VALUE, 3e38)]


def varlen(*inputs):
    return attend(*inputs)[0]


def jagged(query, key, value, ends, _):
    return attend_jagged(query, key, value, ends.long(), None)


def flex(query, key, value, ends, _, masks=True):
    ids = torch.bucketize(torch.arange(len(query)), ends.cpu(), right=True).to(query.device)
    mask = score_mod = None
    if masks:
        shape = None, None, len(query), len(key), query.device, 8
        mask = create_block_mask(lambda b, h, q, k: ids[q] == ids[k], *shape)
    else:
        score_mod = lambda s, b, h, q, k: torch.where(ids[q] == ids[k], s, -math.inf)  # noqa: E731
    arrays = (x.transpose(0, 1)[None] for x in (query, key, value))
    return flex_attention(*arrays, score_mod, mask, enable_gqa=True)[0].transpose(0, 1)


def formula(*inputs):
    return one_by_one(*inputs)[0]


def both_passes(function, device, inputs):
    grad, *arrays = to(device, inputs)
    output = function(*(x.requires_grad_() for x in arrays[:3]), *arrays[3:])
    return to("cpu", (output, *torch.autograd.grad(output, arrays[:3], grad)))


def assert_isolated(ours, lengths, width=8, **close):
    """The second sequence gets each fault in turn."""
    clean = torch.randn(sum(lengths), 4, width), *packing(lengths, width=width)
    is_other = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)) != 1
    for array, number in (*FAULTS, *OTHER_FAULTS):
        inputs = to("cpu", clean)
        inputs[array][lengths[0] + 1, 1, slice(None) if math.isfinite(number) else 2] = number
        actual, expected = both_passes(ours, "tpu", inputs), both_passes(formula, "cpu", inputs)
        assert_same(*([x[is_other] for x in y] for y in (actual, expected)), **close or CLOSE)
        if (array, number) in FAULTS:
            assert not all(x.isfinite().all() for x in actual)
            assert_same(actual[0], expected[0], **close or CLOSE)
            assert_same(*([x.isfinite() for x in y] for y in (actual, expected)))


def test_sequences_in_one_block():
    assert_isolated(varlen, [3, 9, 4])


@pytest.mark.parametrize("form", [varlen, pytest.param(flex, marks=pytest.mark.slow)])
def test_sequences_in_blocks(form, small_blocks):
    assert_isolated(form, [5, 11, 1, 10])


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        jagged,
        torch.compile(varlen),
        torch.compile(jagged),
        torch.compile(flex),
        functools.partial(flex, masks=False),
    ],
    ids=["jagged", "compiled varlen", "compiled jagged", "compiled flex", "masked by score_mod"],
)
def test_sequences_in_other_forms(form):
    assert_isolated(form, [3, 9, 4])


@pytest.mark.slow
@pytest.mark.parametrize("form", [varlen, flex])
def test_padded_sequences(form):
    with torch.tpu.set_dynamic_shapes("always"):
        assert_isolated(form, [3, 11, 5])


def test_blocks_and_queries_that_a_block_mask_leaves_out():
    def allows(b, h, q, k):
        return (q < 12) & (k // 4 != 1)

    def ours(query, key, value, table):
        mask = create_block_mask(allows, None, None, 16, 16, "tpu", 4)
        return flex_attention(query, key, value, lambda s, b, h, q, k: s * table[h], mask)

    def oracle(query, key, value, table):
        allowed = allows(0, 0, torch.arange(16)[:, None], torch.arange(16))
        return plain(query, key, value, allowed, lambda s: s * table[:, None, None])[0]

    def gradients(function, grad, *inputs):
        output = function(*(x.requires_grad_() for x in inputs))
        return output, torch.autograd.grad(output, inputs, grad)

    inputs = *torch.randn(4, 1, 2, 16, 8), torch.rand(2)
    expected = gradients(oracle, *to("cpu", inputs))
    for array in (GRAD, QUERY):
        inputs[array][:, :, 12:] = math.nan
    inputs[KEY][:, :, 4:8], inputs[VALUE][:, :, 4:8] = math.nan, math.inf
    assert_same(gradients(ours, *to("tpu", inputs)), expected, **CLOSE)


@pytest.mark.parametrize("array", [1, 2])
def test_the_pages_of_another_sequence(array):
    inputs = packing([1, 2, 1], key_lengths := [7, 9, 6])
    inputs[array][8, 1, 2] = math.nan
    query, key, value, queries, keys = inputs
    *pools, table = paged(key, value, key_lengths)
    options = to("tpu", {"block_table": table, "seqused_k": keys.diff()})
    actual = attend(*to("tpu", (query, *pools, queries, None)), **options)
    assert_same(actual, one_by_one(*inputs), **CLOSE)

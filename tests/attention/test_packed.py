"""`varlen_attn` and jagged tensors, against the plain formula on each sequence."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import AuxRequest, varlen_attn, varlen_attn_out
from torch.utils.checkpoint import checkpoint

from tests.attention.formula import CLOSE, assert_agree, plain, with_gradients
from tests.helpers import assert_same, compiles_of, to


def boundaries(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def packing(lengths, key_lengths=None, width=8):
    key_lengths = key_lengths or lengths
    keys = torch.randn(2, sum(key_lengths), 2, width)
    return torch.randn(sum(lengths), 4, width), *keys, boundaries(lengths), boundaries(key_lengths)


def one_by_one(query, key, value, queries, keys, window_size=(-1, -1), scale=None):
    left, right = (math.inf if side < 0 else side for side in window_size)
    results = []
    for own, other in zip(*(itertools.pairwise(x.tolist()) for x in (queries, keys)), strict=True):
        parts = query[slice(*own)], key[slice(*other)], value[slice(*other)]
        ahead = torch.arange(-len(parts[1]), 0) - torch.arange(-len(parts[0]), 0)[:, None]
        allowed = (ahead >= -left) & (ahead <= right)
        results.append(plain(*(x.transpose(0, 1)[None] for x in parts), allowed, scale=scale))
    output, log_total = (torch.cat(part, 2)[0] for part in zip(*results, strict=True))
    return output.transpose(0, 1), log_total.detach()  # PyTorch drops the second's gradient.


def attend(*inputs, longest=99, **options):
    aux = AuxRequest(lse=True)
    results = varlen_attn(*inputs, longest, longest, enable_gqa=True, return_aux=aux, **options)
    return results[0], results[1].detach()


def with_options(**options):
    return functools.partial(attend, **options), functools.partial(one_by_one, **options)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 0), (2, 4), (0, -1)])
def test_in_blocks(window, small_blocks):
    inputs = packing([5, 0, 23, 1, 9, 4], [5, 2, 30, 7, 4, 0])
    assert_agree(*with_options(window_size=window, scale=0.3), *inputs)


def test_in_every_mode(mode):
    assert_agree(*with_options(window_size=(-1, 0)), *packing([3, 9, 4]))


def test_at_the_real_block_sizes():
    assert_agree(*with_options(window_size=(200, 0)), *packing([300, 17, 290]))


@pytest.mark.parametrize("compiles", [False, True])
def test_new_packings_compile_nothing(compiles):
    run, counts = torch.compile(attend, fullgraph=True) if compiles else attend, []
    for count, total in zip(
        [5, 7, 6, 5, 7, 6, 7, 5], [41, 50, 35, 61, 44, 57, 38, 63], strict=True
    ):
        lengths = [total // count] * (count - 1)
        lengths.append(total - sum(lengths))
        ours = functools.partial(run, longest=max(lengths))
        counts.append(compiles_of(assert_agree, ours, one_by_one, *packing(lengths)))
    assert counts[-3:] == [0] * 3


def test_a_compiled_call_is_one_program_whatever_its_longest_sequence():
    run = torch.compile(lambda x, ends, most: varlen_attn(x + 1, x, x, ends, ends, most, most) * 2)
    x = torch.randn(20, 2, 8)
    for first in (11, 12, 13, 14):
        inputs = to("tpu", (x, ends := boundaries([first, 20 - first])))
        torch.tpu.reset_stats()
        assert_same(run(*inputs, first), one_by_one(x + 1, x, x, ends, ends)[0] * 2, **CLOSE)
    assert (torch.tpu.stats().launches, torch.tpu.stats().compiles) == (1, 0)


@pytest.mark.parametrize("compiles", [False, True])
def test_under_autocast_and_checkpointing(compiles):
    def ours(*inputs):
        with torch.autocast("tpu"):
            return checkpoint(attend, *inputs, use_reentrant=False)

    inputs = packing([3, 9, 4])
    actual = with_gradients(torch.compile(ours) if compiles else ours, *to("tpu", inputs))
    assert actual[0][0].dtype == torch.bfloat16
    expected = with_gradients(one_by_one, *inputs)
    assert_same(actual, expected, rtol=0.05, atol=0.05, check_dtype=False)


def test_tokens_after_the_last_sequence_reach_nothing():
    *arrays, ends, _ = packing([4, 6])
    longer = [F.pad(x, (0, 0, 0, 0, 0, 3), value=math.nan) for x in arrays]
    (output, _), grads = with_gradients(attend, *to("tpu", [*longer, ends, ends]))
    (expected, _), wanted = with_gradients(one_by_one, *arrays, ends, ends)
    padded = [F.pad(x, (0, 0, 0, 0, 0, 3)) for x in (expected, *wanted)]
    assert_same([output, *grads], padded, **CLOSE)


def paged(key, value, key_lengths, page_size=4, pages_each=9):
    """Shuffled pages, with NaN wherever no token is."""
    count = len(key_lengths) * pages_each
    table = torch.randperm(count).view(-1, pages_each).int()
    slots = (table[..., None] * page_size + torch.arange(page_size)).flatten(1)
    used = torch.cat([row[:length] for row, length in zip(slots, key_lengths, strict=True)])
    pools = [x.new_full((count * page_size, *x.shape[1:]), math.nan) for x in (key, value)]
    pools = [p.index_copy(0, used, x) for p, x in zip(pools, (key, value), strict=True)]
    return *(pool.unflatten(0, (count, page_size)) for pool in pools), table


@pytest.mark.parametrize("lengths", [[1, 1, 1], [3, 11, 2]])
def test_paged_keys(lengths, small_blocks):
    query, key, value, queries, keys = packing(lengths, key_lengths := [7, 33, 16])
    *pools, table = paged(key, value, key_lengths)
    inputs = to("tpu", (query, *pools, queries, None))
    options = to("tpu", {"block_table": table, "seqused_k": keys.diff(), "window_size": (-1, 0)})
    expected = one_by_one(query, key, value, queries, keys, (-1, 0))
    assert_same(attend(*inputs, **options), expected, **CLOSE)
    out = torch.empty_like(inputs[0])
    varlen_attn_out(out, *inputs, 11, 33, enable_gqa=True, **options)
    assert_same(out, expected[0], **CLOSE)


def test_a_cache_that_is_partly_used():
    query, key, value, queries, keys = packing([2, 1], [5, 3])
    caches = [x.new_full((16, 2, 8), math.nan) for x in (key, value)]
    for cache, x in zip(caches, (key, value), strict=True):
        cache[:5], cache[8:11] = x[:5], x[5:]
    inputs = to("tpu", (query, *caches, queries, boundaries([8, 8])))
    actual = attend(*inputs, seqused_k=keys.diff().to("tpu"))
    assert_same(actual, one_by_one(query, key, value, queries, keys), **CLOSE)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({3: boundaries([9, -2])}, "cu_seq_q must not fall"),
        ({4: boundaries([3, 9])}, "cu_seq_k must not fall"),
        ({4: boundaries([7])}, "cu_seq_k must be a 1-d int32 tensor of length 3"),
        ({2: torch.randn(7, 2, 8).half()}, "one float dtype"),
        ({2: torch.randn(7, 2, 4)}, "of one width"),
    ],
)
def test_bad_calls(change, words):
    inputs = [change.get(position, x) for position, x in enumerate(packing([3, 4]))]
    with pytest.raises(RuntimeError, match=words):
        attend(*to("tpu", inputs))[0].cpu()


def test_a_page_that_does_not_exist():
    query, key, value, queries, keys = packing([1], [6])
    *pools, table = paged(key, value, [6])
    options = to("tpu", {"block_table": table + 9, "seqused_k": keys.diff()})
    with pytest.raises(IndexError, match="no such page"):
        attend(*to("tpu", (query, *pools, queries, None)), **options)[0].cpu()


def attend_jagged(query, key, value, ends, _, **options):
    nested = (torch.nested.nested_tensor_from_jagged(x, ends) for x in (query, key, value))
    nested = [x.transpose(1, 2) for x in nested]
    output = F.scaled_dot_product_attention(*nested, enable_gqa=True, **options)
    return output.transpose(1, 2).values()


@pytest.mark.parametrize(("is_causal", "compiles"), [(False, False), (True, False), (True, True)])
def test_jagged_tensors(is_causal, compiles):
    query, key, _, ends, _ = packing([3, 9, 4], width=6)
    ours = functools.partial(attend_jagged, is_causal=is_causal)
    assert_agree(
        torch.compile(ours) if compiles else ours,
        lambda *inputs: one_by_one(*inputs, (-1, 0 if is_causal else -1))[0],
        *(query, key, torch.randn(16, 2, 10), ends.long(), ends),
    )


def test_jagged_tensors_under_autocast_and_checkpointing(mode):
    def ours(*inputs):
        with torch.autocast("tpu"):
            return checkpoint(attend_jagged, *inputs, use_reentrant=False)

    *arrays, ends, _ = packing([3, 9, 4])
    inputs = *arrays, ends.long(), ends
    actual = with_gradients(ours, *to("tpu", inputs))
    assert actual[0].dtype == torch.bfloat16
    expected = with_gradients(lambda *x: one_by_one(*x)[0], *inputs)
    assert_same(actual, expected, rtol=0.05, atol=0.05, check_dtype=False)


def test_a_jagged_tensor_from_a_list_through_a_layer():
    rows, layer = [torch.randn(length, 8) for length in (3, 6)], torch.nn.Linear(8, 8)

    def through(x):
        x = layer(x).unflatten(-1, (2, 4)).transpose(1, 2)
        return F.scaled_dot_product_attention(x, x, x).transpose(1, 2).flatten(-2)

    expected = [through(row[None])[0] for row in rows]
    layer.to("tpu")
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged, device="tpu")
    assert_same([*through(nested).unbind()], expected, **CLOSE)


def test_the_dropout_of_jagged_tensors_is_replayed_in_the_backward_pass():
    zeros, value = torch.zeros(12, 1, 12).to("tpu"), torch.eye(12)[:, None].to("tpu")
    ends = torch.tensor([0, 5, 12]).to("tpu")
    weights = attend_jagged(zeros, zeros, value.requires_grad_(), ends, None, dropout_p=0.5)
    weights.backward(value.detach())
    assert_same(value.grad[:, 0].T, weights[:, 0])
    assert 15 < weights.count_nonzero() < 60


def test_jagged_tensors_are_padded_and_reduced_on_the_device():
    def run(values, ends):
        nested = torch.nested.nested_tensor_from_jagged(values, ends, max_seqlen=9)
        padded = nested.to_padded_tensor(-1.5)
        unpadded = torch.ops.aten._padded_dense_to_jagged_forward(padded.detach(), [ends])
        return padded, nested.detach().sum(1), unpadded, nested.detach().softmax(1).values()

    inputs = torch.randn(16, 6), boundaries([3, 0, 9, 4]).long()
    assert_agree(run, run, *inputs)

"""`flex_attention` against the plain formula on the CPU."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask
from torch.utils.checkpoint import checkpoint

from tests.attention.formula import CLOSE, assert_agree, heads, plain, with_gradients
from tests.helpers import assert_same, compiles_of, to


def causal(b, h, q, k):
    return q >= k


def indices_of(query, key):
    return torch.meshgrid(*map(torch.arange, (*query.shape[:3], key.size(2))), indexing="ij")


def both_forms(functions, block_size=8, run=flex.flex_attention, by_head=False):
    """`functions` makes a score and a mask function from the inputs after the first three."""

    def ours(query, key, value, *captured):
        score_mod, mask_mod = functions(*captured)
        shape = len(query), query.size(1) if by_head else None, query.size(2), key.size(2)
        mask = mask_mod and create_block_mask(mask_mod, *shape, query.device, block_size)
        options = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        output, extra = run(query, key, value, score_mod, mask, **options)
        return output, extra.lse

    def oracle(query, key, value, *captured):
        (score_mod, mask_mod), at = functions(*captured), indices_of(query, key)
        change = score_mod or (lambda score, *_: score)
        return plain(query, key, value, mask_mod and mask_mod(*at), lambda s: change(s, *at))

    return ours, oracle


def documents(batch, length):
    return (torch.rand(batch, length) < 0.15).cumsum(1)


def packed_with_slopes(ids, slopes):
    return (
        lambda score, b, h, q, k: score - slopes[h] * (q - k),
        lambda b, h, q, k: (ids[b, q] == ids[b, k]) & (q >= k),
    )


CASES = {
    "nothing": (lambda: (None, None), []),
    "window": (lambda: (None, lambda b, h, q, k: (q >= k) & (q - k < 5)), []),
    "empty rows": (lambda: (None, lambda b, h, q, k: (q % 3 > 0) & (q > 9) & (k < q)), []),
    "soft cap": (lambda: (lambda score, *_: 2 * torch.tanh(score / 2), causal), []),
    "no number where masked": (lambda: (lambda s, b, h, q, k: s * (q - k + 1).log(), causal), []),
    "relative bias": (lambda t: (lambda s, b, h, q, k: s + t[h, q - k], None), [(4, 90)]),
    "whole bias": (lambda t: (lambda s, b, h, q, k: s + t[b, h, q, k], causal), [(2, 4, 43, 35)]),
    "temperature": (lambda t: (lambda s, *_: s * t.exp() + t.detach() * s, causal), [()]),
    "computed table": (lambda t: (lambda s, b, h, q, k: s * t.exp()[h], None), [(4,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_in_blocks(name, small_blocks):
    functions, shapes = CASES[name]
    ours, oracle = both_forms(functions)
    if name == "no number where masked":  # The formula's gradient would be NaN too.
        oracle = both_forms(lambda: (lambda s, b, h, q, k: s * ((q - k).abs() + 1).log(), causal))[
            1
        ]
    query, key, _ = heads(43, 35, batch=2)
    assert_agree(ours, oracle, query, key, torch.randn(2, 2, 35, 6), *map(torch.randn, shapes))


def test_in_every_mode(mode):
    inputs = *heads(24, 24, batch=2), documents(2, 24), torch.rand(4)
    assert_agree(*both_forms(packed_with_slopes), *inputs)


@pytest.mark.parametrize("block_size", [128, (64, 256)])
def test_at_the_real_block_sizes(block_size):
    inputs = *heads(600, 600), documents(1, 600) // 20, torch.rand(4) / 50
    assert_agree(*both_forms(packed_with_slopes, block_size), *inputs, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic):
    run = torch.compile(flex.flex_attention, dynamic=dynamic, fullgraph=True)
    for length in (24, 29):
        inputs = *heads(length, length, batch=2), documents(2, length), torch.rand(4)
        assert_agree(*both_forms(packed_with_slopes, run=run), *inputs)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_compiled_call_is_one_program_with_the_ops_around_it(context):
    mask = create_block_mask(causal, None, None, 20, 20, "tpu")
    run = torch.compile(lambda x: flex.flex_attention(x + 1, x, x, block_mask=mask) * 2)
    x = torch.randn(1, 2, 20, 8)
    with context():
        run(given := x.to("tpu")).cpu()
        torch.tpu.reset_stats()
        assert_same(run(given), plain(x + 1, x, x, torch.ones(20, 20).tril() > 0)[0] * 2, **CLOSE)
    assert torch.tpu.stats().launches == 1


@pytest.mark.parametrize("compiles", [False, True])
def test_under_autocast_and_checkpointing(compiles):
    def attend(*inputs, **options):
        with torch.autocast("tpu"):
            return checkpoint(flex.flex_attention, *inputs, use_reentrant=False, **options)

    ours, oracle = both_forms(packed_with_slopes, run=torch.compile(attend) if compiles else attend)
    inputs = *heads(24, 24), documents(1, 24), torch.rand(4)
    actual = with_gradients(ours, *to("tpu", inputs))
    assert actual[0][0].dtype == torch.bfloat16
    assert_same(actual, with_gradients(oracle, *inputs), rtol=0.05, atol=0.05, check_dtype=False)


def test_masks_by_head_and_keys_shared_by_the_batch(small_blocks):
    def functions():
        return None, lambda b, h, q, k: (q >= k) & (q - k <= 4 * h + b)

    inputs = torch.randn(3, 4, 32, 8), *heads(32, 32)[1:]
    assert_agree(*both_forms(functions, by_head=True), *inputs)


def test_only_the_listed_blocks_count():
    counts, columns = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[1, 0], [1, 0]]]]).int()
    mask = BlockMask.from_kv_blocks(counts.to("tpu"), columns.to("tpu"), BLOCK_SIZE=4)
    allowed = torch.ones(8, 8, dtype=torch.bool)
    allowed[:4, :4] = False
    assert_agree(
        lambda *x: flex.flex_attention(*x, block_mask=mask, enable_gqa=True),
        lambda *x: plain(*x, allowed)[0],
        *heads(8, 8),
    )


def test_chained_indices_constants_and_the_peak():
    def attend(x, table):
        def score_mod(score, b, h, q, k):
            steps = torch.tensor([1.0, 2.0], device=score.device)
            return score * steps[h] + table[h][q, k] + table[0, q, -1] + table.size(1)

        return flex.flex_attention(x, x, x, score_mod, return_aux=AuxRequest(max_scores=True))

    x, table = torch.randn(1, 2, 9, 4), torch.randn(2, 9, 9)
    scores = x @ x.mT / 2 * torch.tensor([1, 2]).view(2, 1, 1) + table + table[0, :, -1:] + 9
    output, extra = attend(*to("tpu", (x, table)))
    assert_same((output, extra.max_scores), (scores.softmax(-1) @ x, scores.amax(-1)), **CLOSE)


def test_float64_passes_gradcheck(small_blocks):
    ours = both_forms(CASES["relative bias"][0])[0]
    inputs = to("tpu", [*heads(19, 18, 2, torch.float64), torch.randn(4, 40).double()])
    assert torch.autograd.gradcheck(ours, [x.requires_grad_() for x in inputs], fast_mode=True)


@pytest.mark.parametrize("compiles", [False, True])
def test_new_packings_windows_and_lengths_compile_nothing(compiles):
    def functions(ids, slopes):
        score_mod, in_document = packed_with_slopes(ids, slopes)
        return score_mod, lambda b, h, q, k: in_document(b, h, q, k) & (q - k < window)

    run = torch.compile(flex.flex_attention) if compiles else flex.flex_attention
    forms, counts = both_forms(functions, run=run), []
    for length in (41, 50, 35, 61, 44, 57, 38, 63, 47):
        window = length // 5
        inputs = *heads(length, length), documents(1, length), torch.rand(4)
        counts.append(compiles_of(assert_agree, *forms, *inputs))
    assert counts[-3:] == [0] * 3


def test_in_a_captured_step():
    mask, inputs = create_block_mask(causal, None, None, 16, 16, "tpu"), heads(16, 16)
    step = torch.tpu.capture(lambda *x: flex.flex_attention(*x, block_mask=mask, enable_gqa=True))
    for factor in range(5):
        scaled = [x * factor for x in inputs]
        expected = plain(*scaled, torch.ones(16, 16).tril() > 0)[0]
        assert_same(step(*to("tpu", scaled)), expected, **CLOSE)


def test_an_index_out_of_bounds_is_an_error_only_where_it_counts():
    x, table = to("tpu", [torch.randn(1, 1, 8, 4), torch.randn(3)])

    def attend(width):
        mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < width), 1, 1, 8, 8, "tpu")
        return flex.flex_attention(x, x, x, lambda s, b, h, q, k: s + table[q - k], mask).cpu()

    assert attend(3).isfinite().all()
    with pytest.raises(IndexError, match="score_mod or mask_mod indexes"):
        attend(4)


def test_bad_calls():
    x = torch.randn(3, 1, 8, 4).to("tpu")
    with pytest.raises(RuntimeError, match="made for a batch and heads of"):
        flex.flex_attention(x, x, x, block_mask=create_block_mask(causal, 2, 1, 8, 8, "tpu"))
    with pytest.raises(RuntimeError, match="draws random numbers"):
        flex.flex_attention(x, x, x, lambda score, *_: score + torch.rand_like(score))

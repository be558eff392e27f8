"""The forms that a TPU gets: which calls reach the kernel, its values, and the memory."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from jax.experimental.pallas import tpu as pltpu
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torchtpu
from sweeps.tpu import launches_of, refusals_among, text_of
from tests.attention import test_flex, test_isolation, test_packed
from tests.attention.formula import assert_agree, heads, plain, with_gradients
from tests.attention.test_dense import attend
from tests.helpers import assert_same, to
from tests.ops.test_interpreted_kernels import interpreted
from torchtpu.ops.attention import blocks, passes, spans, splash
from torchtpu.ops.attention.call import Attention, Bias, Results
from torchtpu.runtime.chips import CHIPS

pytestmark = pytest.mark.slow

QUERIES, KEYS = torch.arange(300)[:, None], torch.arange(380)
MASKS = {
    "window": (QUERIES >= KEYS) & (QUERIES - KEYS < 40),
    "documents": (QUERIES // 110 == KEYS // 110) & (QUERIES % 50 > 0),
    "padding with holes": (KEYS % 7 > 0) & (KEYS < 200) & (QUERIES >= KEYS),
}


def described(query, key, value, allowed):
    bias = Bias(jnp.where(allowed, 0, -jnp.inf).astype(query.dtype)[None, None])
    precision = jax.lax.Precision.DEFAULT
    return Attention(query, key, value, jnp.float32(0.1), precision, blocks.LARGE, change=bias)


@pytest.mark.parametrize(
    ("mask", "dtype", "tolerance"),
    [*((name, jnp.float32, 1e-3) for name in MASKS), ("window", jnp.bfloat16, 5e-2)],
)
def test_the_kernel_in_the_tpu_interpreter(mask, dtype, tolerance):
    inputs = torch.randn(1, 2, 300, 40), *torch.randn(2, 1, 1, 380, 40)
    formula = functools.partial(plain, allowed=MASKS[mask], scale=0.1)
    expected = with_gradients(formula, *to("cpu", inputs))
    given = [torch.arange(y.numel()).sin().view(y.shape) for y in expected[0]]

    def both_passes(allowed, grad, grad_log_total, *arrays):
        call = described(*(x.astype(dtype) for x in arrays), allowed)
        results = splash.forward(call, found := spans.find(call))
        grads = Results(grad.astype(dtype), grad_log_total)
        return results[:2], tuple(splash.backward(call, found, results, grads))

    actual = interpreted(both_passes, MASKS[mask], *given, *inputs)
    assert_same(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("allowed", "fits"),
    [
        *((mask, True) for mask in MASKS.values()),
        ((QUERIES + KEYS) % 2 == 0, False),
        (MASKS["window"] | (KEYS < 2), False),
    ],
)
def test_only_a_mask_of_spans_goes_to_the_kernel(allowed, fits, small_blocks):
    arrays = [jnp.asarray(x.numpy()) for x in (*heads(300, 380), allowed)]
    assert jax.jit(lambda *x: spans.find(described(*x)).is_exact)(*arrays) == fits


@pytest.fixture
def kernel_on_the_stand_in(monkeypatch):
    """As with `small_blocks`, a test has lengths of its own. Gives the passes that were traced."""
    traced = []

    def as_on_tpu(default, on_tpu, *trees, **_):
        traced.append(default)
        with pltpu.force_tpu_interpret_mode(True):
            return on_tpu(*trees)

    monkeypatch.setattr(passes, "by_platform", as_on_tpu)
    return traced


def soft_capped_documents(ids):
    return lambda s, *_: torch.tanh(s / 3) * 3, lambda b, h, q, k: ids[b, q] == ids[b, k]


def by_head():
    return None, lambda b, h, q, k: q >= k + h


def calls(length, dtype=torch.float32):
    """For each, our function, the oracle, and the inputs."""
    arrays = heads(length, length, 64, dtype, batch=2)
    is_real = torch.arange(length) < torch.tensor([length - 70, 100]).view(2, 1, 1, 1)
    *packed, ends, _ = test_packed.packing([100, 31, length - 131], width=64)
    ids = test_flex.documents(2, length) // 9
    return {
        "padding mask": (attend, attend, *arrays, is_real),
        "causal": (*[functools.partial(attend, is_causal=True)] * 2, *arrays),
        "varlen": (
            *test_packed.with_options(window_size=(50, 0)),
            *(*(x.to(dtype) for x in packed), ends, ends),
        ),
        "flex": (*test_flex.both_forms(soft_capped_documents, 128), *arrays, ids),
        "flex by head": (*test_flex.both_forms(by_head, 128, by_head=True), *arrays),
    }


@pytest.mark.parametrize("name", ["padding mask", "varlen", "flex", "flex by head"])
def test_a_whole_call_in_the_tpus_form(name, kernel_on_the_stand_in):
    assert_agree(*calls(1031 if name == "padding mask" else 271)[name], rtol=1e-3, atol=1e-3)
    assert len(kernel_on_the_stand_in) == 2


@pytest.mark.parametrize("form", [test_isolation.varlen, test_isolation.flex])
def test_sequences_stay_apart_in_the_tpus_form(form, kernel_on_the_stand_in):
    test_isolation.assert_isolated(form, [60, 31, 50], width=64, rtol=1e-3, atol=1e-3)
    assert len(kernel_on_the_stand_in) == 2


def test_nan_outside_every_sequence_stays_with_the_kernel(kernel_on_the_stand_in, monkeypatch):
    def spoiled(run):
        return lambda *given: jax.tree.map(lambda x: x + math.nan, run(*given))

    for name in ("forward", "backward"):
        monkeypatch.setattr(blocks, name, spoiled(getattr(blocks, name)))
    inputs = torch.randn(130, 4, 64), *test_packed.packing([90, 40], width=64)
    expected = test_isolation.both_passes(test_isolation.formula, "cpu", inputs)
    longer = [F.pad(x, (0, 0, 0, 0, 0, 9), value=math.nan) for x in inputs[:4]]
    actual = test_isolation.both_passes(test_isolation.varlen, "tpu", [*longer, *inputs[4:]])
    assert_same(actual, [F.pad(x, (0, 0, 0, 0, 0, 9)) for x in expected], rtol=1e-3, atol=1e-3)
    assert len(kernel_on_the_stand_in) == 2


def kernels_of(function, inputs, chip="v6e"):
    launched = launches_of(lambda: with_gradients(function, *to("tpu", inputs)), chip)
    assert not refusals_among(launched)
    texts = [text_of(each) for each in launched if "attention" in each.program.name]
    return [[phase for phase in ("fwd", "dq", "dkv") if f"splash_mha_{phase}" in t] for t in texts]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", ["padding mask", "varlen", "flex"])
def test_each_chip_gets_the_kernel_and_the_backward_pass_does_not_repeat_the_forward(name, chip):
    ours, _, *inputs = calls(1100, torch.bfloat16)[name]
    assert kernels_of(ours, inputs, chip) == [["fwd"], ["dq", "dkv"]]


def test_padded_lengths_get_the_kernel_unless_the_plain_formula_is_forced():
    ours, _, *inputs = calls(1100)["causal"]
    with torch.tpu.set_dynamic_shapes("always"):
        assert kernels_of(ours, inputs) == [["fwd"], ["dq", "dkv"]]
    with sdpa_kernel(SDPBackend.MATH):
        assert kernels_of(ours, inputs) == []


def working_bytes(function, inputs, with_backward):
    def step():
        result = function(*inputs)
        return torch.autograd.grad(result, inputs, result) if with_backward else result

    with torch.set_grad_enabled(with_backward):
        parts = torchtpu.estimate(step).breakdown
    return parts["temporaries"] + parts["activations and gradients"]


@pytest.mark.parametrize("form", ["causal", "mask", "dropout", "flex", "varlen"])
def test_8192_tokens_need_a_tenth_of_the_plain_formulas_memory(form, fused):
    with torch.device("meta"):
        inputs = [x.requires_grad_() for x in heads(8192, 8192, 128, torch.bfloat16)]
        mask = torch.empty(8192, 8192, dtype=torch.bfloat16)
    options = {"mask": {"attn_mask": mask}, "dropout": {"dropout_p": 0.1}}
    ours = dense = functools.partial(attend, **options.get(form, {"is_causal": True}))
    if form == "flex":
        listed = create_block_mask(test_flex.causal, None, None, 8192, 8192, "cpu")
        ours = lambda *x: flex_attention(*x, block_mask=listed.to("tpu"), enable_gqa=True)  # noqa: E731
    if form == "varlen":

        def ours(*arrays):
            ends = test_packed.boundaries([4096] * 2).to("tpu")
            return test_packed.attend(*(x[0].transpose(0, 1) for x in arrays), ends, ends)[0]

    for with_backward in (False, True):
        own = working_bytes(ours, inputs, with_backward)
        with sdpa_kernel(SDPBackend.MATH):
            assert 10 * own <= working_bytes(dense, inputs, with_backward)

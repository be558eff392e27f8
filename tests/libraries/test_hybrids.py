"""The recurrences of hybrid models, beside Transformers' own forms on the CPU."""

import re

import pytest
import torch
from torch.autograd import forward_ad
from transformers.models.mamba import modeling_mamba
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5

from sweeps.tpu import launches_of, refusals_among, text_of
from tests.helpers import assert_same, on_both, run_python, to
from tests.libraries.test_replayed_generate import LINEAR
from tests.libraries.tiny import language_model, sequences

pytestmark = pytest.mark.slow

MODELS = {
    "qwen3_5_text": LINEAR,
    "mamba": {"state_size": 8},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
}


def delta_rule(query, key, value, decay, rate, state, form="chunk"):
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    rule = getattr(modeling_qwen3_5, f"torch_{form}_gated_delta_rule")
    return rule(query, key, value, g=-decay.sigmoid(), beta=rate.sigmoid(), **options)


def delta_steps(*given):
    return delta_rule(*given, form="recurrent")


def mamba(x, steps, writes, reads, gate, rates, skip, bias):
    given = x.mT, steps.mT, -rates.exp(), writes.mT, reads.mT, skip, gate.mT, bias
    return modeling_mamba.mamba_selective_scan(*given, delta_softplus=True, return_last_state=True)


def mamba2(x, steps, writes, reads, rates, skip, bias, state):
    given = x, steps, -rates.exp(), writes, reads, 16, skip, bias, state
    options = {"dt_softplus": True, "dt_limit": (0.1, 2.0), "return_final_states": True}
    return modeling_mamba2.mamba2_chunk_scan(*given, **options)


# What each token has, and the shapes of the other arguments.
SHAPES = {
    delta_rule: ([(2, 8), (2, 8), (4, 6), (4,), (4,)], [(3, 4, 8, 6)]),
    mamba: ([(6,), (6,), (5,), (5,), (6,)], [(6, 5), (6,), (6,)]),
    mamba2: ([(4, 6), (4,), (2, 5), (2, 5)], [(4,), (4,), (4,), (3, 4, 6, 5)]),
}
SHAPES[delta_steps] = SHAPES[delta_rule]


def inputs_of(rule, length):
    by_token, others = SHAPES[rule]
    return [torch.randn(shape) / 2 for shape in (*((3, length, *x) for x in by_token), *others)]


def both_passes(rule, inputs):
    results = rule(*(x.requires_grad_() for x in inputs))
    return results, torch.autograd.grad(sum(x.sin().sum() for x in results), inputs)


@pytest.mark.parametrize("length", [1, 64, 150])
@pytest.mark.parametrize("rule", SHAPES)
def test_a_recurrence_matches_the_cpu(rule, length):
    given = inputs_of(rule, length)
    moved = to("tpu", given)
    torch.tpu.mark_dynamic(moved[0], 1)
    assert_same(both_passes(rule, moved), both_passes(rule, given), rtol=1e-3, atol=1e-3)
    launches = launches_of(lambda: both_passes(rule, moved), computes=False)
    assert not refusals_among(launches)
    products = re.findall("stablehlo.dot_general.*", "".join(map(text_of, launches)))
    assert products or rule in (mamba, delta_steps)
    assert all("[HIGHEST, HIGHEST]" in line for line in products)


def test_a_key_that_repeats_without_decay_loses_no_precision():
    query, key, value, decay, rate, state = inputs_of(delta_rule, 128)
    given = query, torch.ones_like(key), value, decay - 20, rate + 20, state
    assert_same(delta_rule(*to("tpu", given)), delta_steps(*given), rtol=1e-4, atol=1e-4)


def test_a_decoding_step_is_one_op():
    given = to("tpu", inputs_of(delta_steps, 1))
    torch.tpu.reset_stats()
    modeling_qwen3_5.torch_recurrent_gated_delta_rule(*given, True, True)
    assert torch.tpu.stats().ops == 1


@pytest.mark.parametrize("rule", SHAPES)
def test_a_recurrence_in_bfloat16_keeps_its_dtypes(rule):
    given = [x.bfloat16() for x in inputs_of(rule, 20)]
    assert_same(rule(*to("tpu", given)), rule(*given), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("rule", SHAPES)
def test_a_forward_mode_gradient(rule):
    def tangent(x, *others):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones_like(x))
            return forward_ad.unpack_dual(rule(dual, *others)[0]).tangent

    given = inputs_of(rule, 5)
    assert_same(tangent(*to("tpu", given)), tangent(*given), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_a_longer_sequence_takes_no_more_ops(kind, compiles):
    expected, model = on_both(language_model(kind, **MODELS[kind]))
    run, counts = torch.compile(model, fullgraph=True) if compiles else model, []
    for length in (70, 200):
        ids = sequences(2, length)
        torch.tpu.reset_stats()
        logits = run(ids.to("tpu"), use_cache=False).logits
        counts.append(torch.tpu.stats().ops + torch.tpu.stats().host_ops)
        assert_same(logits, expected(ids).logits, rtol=1e-3, atol=1e-3)
    assert counts[1] < counts[0] + 5


@pytest.mark.parametrize("kind", MODELS)
def test_a_padded_batch_generates_alike(kind):
    (expected, model), ids = on_both(language_model(kind, **MODELS[kind])), sequences(2, 11)
    ids[0, :4] = 0
    tokens = model.generate(ids.to("tpu"), attention_mask=(ids > 0).to("tpu"), max_new_tokens=5)
    assert_same(tokens, expected.generate(ids, attention_mask=ids > 0, max_new_tokens=5))


def test_jax_is_imported_by_the_first_call_even_if_that_is_compiled():
    code = """
        import sys, torch, torchtpu
        from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
        print("jax" in sys.modules)
        x = torch.ones(1, 3, 1, 1).to("tpu")
        scan = lambda x: mamba2_chunk_scan(x, x[..., 0], 0 * x[0, 0, 0], x, x, 4)
        print(torch.compile(scan, fullgraph=True)(x).flatten().tolist())
    """
    assert run_python(code).splitlines() == ["False", "[1.0, 2.0, 3.0]"]

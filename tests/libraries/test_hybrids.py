"""Linear attention, and experts."""

import json
from unittest import mock

import kernels
import pytest
import torch
from torch.autograd import forward_ad
from transformers.integrations import moe
from transformers.models.qwen3_5 import modeling_qwen3_5

from sweeps.tpu import launches_of, refusals_among
from tests.helpers import assert_same, on_both, to
from tests.libraries.test_replayed_generate import LINEAR
from tests.libraries.tiny import language_model, sequences

pytestmark = pytest.mark.slow


def both_passes(query, key, value, decay, rate, state):
    inputs = [x.requires_grad_() for x in (query, key, value, decay, rate, state)]
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    results = modeling_qwen3_5.torch_chunk_gated_delta_rule(
        query, key, value, g=-decay, beta=rate, **options
    )
    return results, torch.autograd.grad(sum(x.sin().sum() for x in results), inputs)


@pytest.mark.parametrize("length", [1, 64, 150])
def test_the_delta_rule_matches_the_cpu(length):
    vectors = [torch.randn(3, length, *shape) for shape in ((2, 8), (2, 8), (4, 6))]
    given = *vectors, *torch.rand(2, 3, length, 4).clone().unbind(), torch.randn(3, 4, 8, 6)
    moved = to("tpu", given)
    torch.tpu.mark_dynamic(moved[0], 1)
    assert_same(both_passes(*moved), both_passes(*(x.clone() for x in given)), rtol=1e-3, atol=1e-4)
    assert not refusals_among(launches_of(lambda: both_passes(*moved), computes=False))


def test_a_forward_mode_gradient_of_the_delta_rule():
    def tangent(x, rate):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones_like(x))
            rule = modeling_qwen3_5.torch_chunk_gated_delta_rule
            return forward_ad.unpack_dual(rule(dual, x, x, g=-rate, beta=rate)[0]).tangent

    given = torch.randn(1, 5, 2, 4) / 2, torch.rand(1, 5, 2)
    assert_same(tangent(*to("tpu", given)), tangent(*given), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_longer_sequence_takes_no_more_ops(compiles):
    expected, model = on_both(language_model("qwen3_5_text", **LINEAR))
    run, counts = torch.compile(model, fullgraph=True) if compiles else model, []
    for length in (70, 200):
        ids = sequences(2, length)
        torch.tpu.reset_stats()
        logits = run(ids.to("tpu"), use_cache=False).logits
        counts.append(torch.tpu.stats().ops + torch.tpu.stats().host_ops)
        assert_same(logits, expected(ids).logits, rtol=1e-3, atol=1e-3)
    assert counts[1] < counts[0] + 5


EXPERTS_KERNEL = """
import jax, jax.numpy as jnp, tokamax
from torch_tpu._internal.pallas import jax_op

AS_STORED = jax.lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])

@jax_op(f"{__name__.replace('.', '_')}::experts")
def experts(
    x: jax.Array, chosen: jax.Array, shares: jax.Array, first: jax.Array, second: jax.Array
) -> jax.Array:
    order, sizes = chosen.ravel().argsort(), jnp.bincount(chosen.ravel(), length=len(first))
    product = lambda rows, stack: tokamax.ragged_dot_general(rows, stack, sizes, AS_STORED)
    gate, up = jnp.split(product(x.repeat(chosen.shape[1], 0)[order], first), 2, 1)
    rows = product(jax.nn.silu(gate) * up, second)[order.argsort()]
    return jnp.einsum("tk,tkw->tw", shares, rows.reshape(*chosen.shape, -1))

def experts_forward(module, x, chosen, shares):
    return experts(x, chosen.int(), shares, module.gate_up_proj, module.down_proj)
"""


@torch.no_grad()
def test_a_kernel_for_experts_from_the_hubs_library(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["test"])  # Tokamax parses it.
    (variant := tmp_path / "build" / "torch-tpu").mkdir(parents=True)
    (variant / "__init__.py").write_text(EXPERTS_KERNEL)
    metadata = {"name": "experts", "id": "_experts_tpu", "version": 1, "license": "Apache-2.0"}
    metadata |= {"python-depends": [], "backend": {"type": "tpu"}}
    (variant / "metadata.json").write_text(json.dumps(metadata))
    moe.ALL_EXPERTS_FUNCTIONS.register("own", kernels.get_local_kernel(tmp_path).experts_forward)
    (expected, model), ids = on_both(language_model("qwen3_moe")), sequences(2)
    model.set_experts_implementation("own")
    compiled, given = torch.compile(model, fullgraph=True), ids.to("tpu")
    for run in (model, compiled, compiled):
        torch.tpu.reset_stats()
        assert_same(run(given, use_cache=False).logits, expected(ids).logits, rtol=1e-3, atol=1e-3)
    assert torch.tpu.stats().ops == 1


def test_decoding_copies_no_experts_weights():
    model = language_model("qwen3_moe").to("tpu")
    with mock.patch.object(moe, "_grouped_mm", wraps=moe._grouped_mm) as grouped:
        model.generate(sequences(1).to("tpu"), max_new_tokens=3)
    assert grouped.call_count == 3 * 2 * 2

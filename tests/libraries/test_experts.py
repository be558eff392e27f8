"""Transformers' experts."""

import json
from unittest import mock

import kernels
import pytest
import torch
from transformers.integrations import moe

from sweeps.tpu import launches_of, refusals_among, text_of
from tests.helpers import assert_same, on_both
from tests.libraries.tiny import language_model, sequences

pytestmark = pytest.mark.slow

EXPERTS_KERNEL = """
import jax, jax.numpy as jnp, tokamax
from torch_tpu._internal.pallas import jax_op

AS_STORED = jax.lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])

@jax_op(f"{__name__.replace('.', '_')}::experts")
def experts(
    x: jax.Array, chosen: jax.Array, shares: jax.Array, first: jax.Array, second: jax.Array
) -> jax.Array:
    order, sizes = chosen.ravel().argsort(), jnp.bincount(chosen.ravel(), length=len(first))
    product = lambda *pair: tokamax.ragged_dot_general(*pair, sizes, AS_STORED, implementation=FORM)
    gate, up = jnp.split(product(x.repeat(chosen.shape[1], 0)[order], first), 2, 1)
    rows = product(jax.nn.silu(gate) * up, second)[order.argsort()]
    return jnp.einsum("tk,tkw->tw", shares, rows.reshape(*chosen.shape, -1))

def experts_forward(module, x, chosen, shares):
    return experts(x, chosen.int(), shares, module.gate_up_proj, module.down_proj)
"""


@pytest.fixture(autouse=True)
def _no_arguments(monkeypatch):
    monkeypatch.setattr("sys.argv", ["test"])  # Tokamax parses them.


def register_experts(folder, form):
    (variant := folder / "build" / "torch-tpu").mkdir(parents=True)
    (variant / "__init__.py").write_text(f"FORM = {form!r}{EXPERTS_KERNEL}")
    metadata = {"name": "experts", "id": f"_experts_{form}", "version": 1, "license": "Apache-2.0"}
    metadata |= {"python-depends": [], "backend": {"type": "tpu"}}
    (variant / "metadata.json").write_text(json.dumps(metadata))
    moe.ALL_EXPERTS_FUNCTIONS.register("own", kernels.get_local_kernel(folder).experts_forward)


@torch.no_grad()
def test_a_kernel_for_experts_from_the_hubs_library(tmp_path):
    register_experts(tmp_path, None)
    (expected, model), ids = on_both(language_model("qwen3_moe")), sequences(2)
    model.set_experts_implementation("own")
    compiled, given = torch.compile(model, fullgraph=True), ids.to("tpu")
    for run in (model, compiled, compiled):
        torch.tpu.reset_stats()
        assert_same(run(given, use_cache=False).logits, expected(ids).logits, rtol=1e-3, atol=1e-3)
    assert torch.tpu.stats().ops == 1


@torch.no_grad()
def test_a_kernel_on_tokamaxs_second_ragged_dot_lowers_for_a_tpu(tmp_path):
    pytest.importorskip("tokamax", "0.0.18")
    register_experts(tmp_path, "mosaic_tpu_v2")
    model = language_model("qwen3_moe", hidden_size=256, moe_intermediate_size=128)
    model.to("tpu", torch.bfloat16).set_experts_implementation("own")
    launches = launches_of(lambda: model(sequences(2, 16).to("tpu")), computes=False)
    assert not refusals_among(launches)
    assert any("gmm_v2" in text_of(each) for each in launches)


def test_decoding_copies_no_experts_weights():
    model = language_model("qwen3_moe").to("tpu")
    with mock.patch.object(moe, "_grouped_mm", wraps=moe._grouped_mm) as grouped:
        model.generate(sequences(1).to("tpu"), max_new_tokens=3)
    assert grouped.call_count == 3 * 2 * 2

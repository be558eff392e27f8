"""Transformers' experts."""

import json
from unittest import mock

import kernels
import pytest
import torch
from transformers.integrations import moe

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

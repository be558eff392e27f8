"""Grouped matmul: its values, and its forms for v6e."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.experimental.pallas import tpu as pltpu
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from sweeps.tpu import launches_of, refusals_among
from tests.attention.formula import with_gradients
from tests.helpers import assert_same, on_both, to
from torchtpu.ops import grouped_matmul
from torchtpu.runtime import compiler


def by_groups(x, y, ends):
    """`grouped_mm` by its definition."""
    spans = list(map(slice, [0, *ends.tolist()], ends.tolist()))
    if x.dim() == 3:
        return by_groups(y.mT, x.mT, ends).mT
    if y.dim() == 2:
        return torch.stack([x[:, span] @ y[span] for span in spans])
    parts = [x[span] @ matrix for span, matrix in zip(spans, y, strict=True)]
    return F.pad(torch.cat(parts), (0, 0, 0, len(x) - ends[-1]))


FORMS = {
    "rows": lambda new: (new(41, 6), new(5, 6, 7)),
    "rows, transposed": lambda new: (new(41, 6), new(5, 7, 6).mT),
    "columns": lambda new: (new(5, 7, 6), new(6, 41)),
    "summed": lambda new: (new(6, 41), new(41, 7)),
}
ENDS = torch.tensor([0, 3, 3, 36, 39], dtype=torch.int32)


def grouped(x, y, ends):
    return F.grouped_mm(x, y, offs=ends)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_grouped_mm_and_its_gradients(form, dtype):
    inputs = *FORMS[form](functools.partial(torch.randn, dtype=dtype)), ENDS
    tolerance = max(10 * torch.finfo(dtype).eps, 1e-5 * (dtype == torch.float32), 1e-13)
    expected = with_gradients(by_groups, *to("cpu", inputs))
    actual = []
    launched = launches_of(lambda: actual.append(with_gradients(grouped, *to("tpu", inputs))))
    assert_same(actual[0], expected, rtol=tolerance, atol=tolerance)
    if form.startswith("rows"):
        assert launched and refusals_among(launched) == []


@pytest.mark.parametrize("axis", [0, 1])
def test_the_tpus_forms_of_grouped_mm(axis):
    x, matrices, y = torch.randn(41, 128), torch.randn(5, 128, 128), torch.randn(41, 7)
    arrays = [jnp.asarray(z.numpy()) for z in (x, matrices, y, ENDS)]
    options = jax.lax.Precision.HIGHEST, jnp.float32
    with pltpu.force_tpu_interpret_mode(True):
        rows = grouped_matmul._on_tpu(*arrays[:2], arrays[3], axis, *options)
    summed = grouped_matmul._summed_on_tpu(arrays[0], *arrays[2:], *options)
    expected = by_groups(x, matrices.mT if axis else matrices, ENDS), by_groups(x.T, y, ENDS)
    actual = [torch.tensor(np.asarray(z)) for z in (rows, summed)]
    assert_same(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_unused_experts_are_not_copied_on_the_stand_in(dtype):
    x, weights = torch.ones(8, 64, dtype=dtype), torch.ones(512, 64, 64, dtype=dtype)
    x, weights, ends = to("tpu", (x, weights, torch.full((512,), 8, dtype=torch.int32)))
    (launch,) = launches_of(lambda: grouped(x, weights.mT, ends))
    function = launch.program.function(launch.interface.outputs)
    program = compiler.compile_function(function, launch.program.argument_types(), ())
    assert program.get_compiled_memory_stats().temp_size_in_bytes < weights.nbytes / 20


def test_bad_groups_are_refused():
    x, y = to("tpu", FORMS["rows"](torch.randn))
    with pytest.raises(RuntimeError, match="an int32 vector"):
        grouped(x, y, ENDS.long().to("tpu"))
    for ends in (ENDS.flip(0), ENDS + 3):
        with pytest.raises(RuntimeError, match="offs must not fall"):
            grouped(x, y, ends.to("tpu")).cpu()


@pytest.mark.parametrize("compiled", [False, True])
def test_new_routing_causes_no_wait_and_no_compile(compiled):
    config = Qwen3MoeConfig(hidden_size=16, moe_intermediate_size=8, num_experts=8, vocab_size=8)
    config.update({"num_hidden_layers": 1, "num_experts_per_tok": 2, "initializer_range": 0.5})
    config.update({"num_attention_heads": 2, "num_key_value_heads": 2})
    model = AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")
    cpu_layer, layer = on_both(model.model.layers[0].mlp)
    layer = torch.compile(layer, fullgraph=True) if compiled else layer
    for _ in range(3):
        x = torch.randn(1, 9, 16)
        torch.tpu.reset_stats()
        actual = with_gradients(layer, x.to("tpu"))
        stats = torch.tpu.stats()
        assert_same(actual, with_gradients(cpu_layer, x), rtol=1e-4, atol=1e-4)
    assert (stats.syncs, stats.compiles) == (0, 0)

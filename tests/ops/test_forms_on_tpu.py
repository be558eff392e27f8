"""The lowered text of ops whose plain form would be slow on a TPU."""

import functools
import re
from unittest import mock

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.experimental import pallas as pl

from sweeps.tpu import launches_of, refusals_among, text_of
from tests.helpers import assert_matches_cpu, assert_same, to
from torchtpu.distributed import exchanges, programs
from torchtpu.distributed.payloads import Payload
from torchtpu.graph.executable import Executable
from torchtpu.runtime import lowered, partitions
from torchtpu.runtime.chips import CHIPS


def text_for(work, name):
    launched = launches_of(work, computes=False)
    assert not refusals_among(launched)
    (*texts,) = (text_of(each) for each in launched if name in each.program.name)
    assert texts
    return "\n".join(texts)


def attention_text(batch, queries, keys, dtype=torch.float32, **options):
    inputs = [
        torch.empty(batch, 4, n, 64, dtype=dtype, device="tpu") for n in (queries, keys, keys)
    ]

    def both_passes():
        result = F.scaled_dot_product_attention(*(x.requires_grad_() for x in inputs), **options)
        return torch.autograd.grad(result, inputs, result)

    return text_for(both_passes, "attention")


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 577, 577), {}),
        ((4, 4096, 77), {}),
        ((2, 1024, 1024, torch.float16), {}),
        ((2, 1024, 1024), {"dropout_p": 0.1}),
        ((4, 2048, 2048, torch.bfloat16), {"is_causal": True}),
    ],
    ids=str,
)
def test_attention_has_no_loop_over_its_batch(shape, options):
    text = attention_text(*shape, **options)
    assert "stablehlo.while" not in text


def test_scores_beyond_the_budget_come_in_groups():
    text = attention_text(200, 577, 577)
    assert "tensor<50x4x577x577xf32>" in text and "tensor<200x4x577x577xf32>" not in text


@pytest.mark.parametrize("op", ["gather", "scatter", "scatter_add"])
def test_an_expanded_index_moves_whole_rows(op):
    def call(x, index):
        index = index.expand(3, 5, 16)
        return x.gather(1, index) if op == "gather" else getattr(x, op)(1, index, x[:, 2:7] * 2)

    given = torch.randn(3, 9, 16), torch.stack([torch.randperm(9)[:5] for _ in range(3)])[..., None]
    assert_matches_cpu(call, *given)
    assert_matches_cpu(lambda x, index: x.gather(1, index.expand(3, 5, 7)), *given)
    with torch.tpu.set_dynamic_shapes(False):
        text = text_for(functools.partial(call, *to("tpu", given)), op)
    assert "slice_sizes = array<i64: 1, 1, 16>" in text or "update_window_dims = [2]" in text
    padded = [
        torch.tpu.mark_dynamic(x, dim) for x, dim in zip(to("tpu", given), (2, 0), strict=True)
    ]
    assert_same(call(*padded), call(*given))


@pytest.mark.parametrize(("rows", "tile"), [(8, 16), (300, 128), (1200, 256), (8192, 512)])
def test_megablox_takes_more_rows_from_larger_groups(rows, tile):
    from jax.experimental.pallas.ops.tpu import megablox

    x, matrices = (
        torch.empty(*s, 1024, dtype=torch.bfloat16, device="tpu") for s in ((rows,), (4, 1024))
    )
    ends = torch.empty(4, dtype=torch.int32, device="tpu")
    with mock.patch.object(megablox, "gmm", wraps=megablox.gmm) as kernel:
        text_for(lambda: torch._grouped_mm(x, matrices.mT, ends), "grouped")
    assert kernel.call_args.args[4][0] == tile


@pytest.mark.parametrize(
    ("kind", "option", "sizes"),
    [("all_gather", "", (4096, 16384)), ("reduce_scatter", "SUM", (16384, 4096))],
)
def test_flat_buffers_travel_flat(kind, option, sizes):
    payload = Payload(kind, option, np.dtype("float32"), sizes[:1], sizes[1:])
    text = lowered.lower(CHIPS["v6e"], *programs.guarded(payload, 4))[0].as_text()
    assert re.search(rf"\(tensor<{sizes[0]}x\w+>\) -> tensor<{sizes[1]}x\w+>", text)
    assert "1x4096" not in text


def test_a_kernel_and_a_collective_lower_as_partitions():
    def body(given, result):
        result[...] = given[...] * 2

    def step(x):
        with jax.enable_x64(False):
            doubled = pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
        return [exchanges.maximum(doubled, exchanges.one_group(4))]

    program, _ = lowered.lower(CHIPS["v6e"], step, [jax.ShapeDtypeStruct((8, 128), np.float32)])
    text = str(partitions.over(4, program, "tpu"))
    assert "tpu_custom_call" in text and "stablehlo.all_reduce" in text
    assert "num_partitions = 4" in text and "num_replicas = 1" in text


def test_a_histogram_of_integers_uses_no_floats():
    x = torch.tensor([0, 63, 63, 5, 64, -1, 62], dtype=torch.int32)
    assert_same(x.to("tpu").histc(64, 0, 63), x.float().histc(64, 0, 63).int())
    wide = torch.tensor([-(2**63), 2**63 - 1, 2**61, -(2**61), 2**61])
    assert wide.to("tpu").histc(4).tolist() == [1, 1, 2, 1]
    assert "f64" not in text_for(lambda: x.to("tpu").histc(64, 0, 63), "histc")


def test_a_product_is_hidden_from_its_readers_only_where_they_could_merge():
    x = torch.ones(300, device="tpu")
    assert "select" not in text_for(lambda: x * x, "mul")
    assert "select" in text_for(x.exp, "exp")


def test_one_download_stands_for_many_checks():
    x, index = torch.arange(400.0).to("tpu"), torch.arange(400).flip(0).to("tpu")
    torch.tpu.synchronize()
    with mock.patch.object(
        Executable, "failures", autospec=True, side_effect=Executable.failures
    ) as read:
        for _ in range(100):
            x = x[index]
        assert x[0].item() == 0
        assert not read.called
        with pytest.raises(IndexError):
            [x[index], x[index + 1], x[index]][-1].cpu()

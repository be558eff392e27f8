"""A script in which "cuda" was replaced by "tpu"."""

import re
from pathlib import Path

import pytest
import torch

from torchtpu.preflight import cuda_only


def test_each_name_exists_or_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
    section = page.partition("### Names of torch.cuda")[2].partition("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\| (`.*?) \|", section)))
    missing = {name for name in torch.cuda.__all__ if not hasattr(torch.tpu, name)}
    assert missing <= {*listed}
    assert not [name for name in listed if hasattr(torch.tpu, name)]
    with pytest.raises(AttributeError, match=r"migrating\.md"):
        torch.tpu.cudart()


def test_mixed_precision():
    from torch.tpu.amp import GradScaler, autocast, custom_bwd, custom_fwd

    class Doubled(torch.autograd.Function):
        @staticmethod
        @custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * 2

        @staticmethod
        @custom_bwd
        def backward(ctx, grad):
            return grad * 2

    weight, scaler = torch.ones(2, 2, device="tpu", requires_grad=True), GradScaler(4.0)
    with autocast():
        doubled = Doubled.apply(product := weight @ weight)
    assert (product.dtype, doubled.dtype) == (torch.bfloat16, torch.float32)
    scaler.scale(doubled.sum()).backward()
    assert weight.grad[0, 0].item() == 32
    scaler.step(torch.optim.SGD([weight], 1.0))
    assert weight[0, 0].item() == -7
    assert autocast(dtype=torch.float16)(torch.mm)(weight, weight).dtype == torch.float16


def test_ranges_show_in_a_profile():
    nvtx = torch.tpu.nvtx
    with torch.profiler.profile() as profile, nvtx.range("step {}", 3):
        depths = [nvtx.range_push("outer"), nvtx.range_push("inner"), nvtx.mark("here")]
        depths += [nvtx.range_pop() for _ in range(3)]
    assert depths == [0, 1, None, 1, 0, -1]
    assert {"step 3", "outer", "inner", "here"} <= {event.name for event in profile.events()}


def test_a_wait_can_warn_or_raise():
    x = torch.randn(300).to("tpu")
    try:
        torch.tpu.set_sync_debug_mode("error")
        total = x.sum()
        for wait in (total.item, x.exp().cpu, x.exp().nonzero):
            with pytest.raises(RuntimeError, match="waits for the tpu device"):
                wait()
        torch.tpu.set_sync_debug_mode(1)
        assert torch.tpu.get_sync_debug_mode() == 1
        with pytest.warns(UserWarning, match="waits for the tpu device"):
            total.item()
    finally:
        torch.tpu.set_sync_debug_mode("default")
    assert total.item() == pytest.approx(x.cpu().sum().item(), abs=1e-3)
    with pytest.raises(ValueError, match="warn"):
        torch.tpu.set_sync_debug_mode("loud")


def test_a_graph_in_cudas_spelling():
    x, graph = torch.ones(3, device="tpu"), torch.tpu.CUDAGraph()
    with torch.tpu.graph(graph):
        y = x * 2
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [8] * 3


def test_nested_memory_figures():
    nested = torch.tpu.memory_stats_as_nested_dict()
    assert nested["allocated_bytes"]["all"]["current"] == torch.tpu.memory_allocated()


def test_check_names_a_leftover_autocast(tmp_path):
    (script := tmp_path / "train.py").write_text("import torch\ntorch.cuda.amp.autocast()")
    (found,) = cuda_only.findings_in(str(script))
    assert found.line == 2 and "would train in float32" in found.remedy

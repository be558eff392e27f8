"""A plan or a program from an earlier process is used only where it is still right."""

import json

import pytest
import torch
from torch._decomp import decomposition_table

from tests.helpers import finish, run_python, start_python
from torchtpu.graph import saved_plans
from torchtpu.ops.kit import table

LATE_TRACES = """
    import json, threading, torch, torchtpu
    from torch.utils.flop_counter import FlopCounterMode
    from torchtpu.graph import tracing

    counts, x = torch.arange(5000).to("tpu"), torch.ones(5000).to("tpu")
    kept, seen, original = x.neg(), [], tracing.trace
    torch.tpu.synchronize()

    def trace(*args, **kwargs):
        # A finalizer may do this at any point.
        seen.append([kept.cpu()[0].item(), str(torch.get_default_dtype())])
        return original(*args, **kwargs)

    for _ in range(3):
        y = (counts / 2 + x * 3).sum()
        tracing.trace = trace
        torch.set_default_dtype(torch.float64)
        with torch.inference_mode(), torch.autocast("tpu"), FlopCounterMode(display=False):
            torch.tpu.synchronize()
        torch.tpu.wait_for_compiles()
        torch.set_default_dtype(torch.float32)
        tracing.trace = original
    print(json.dumps([y.item(), str(y.dtype), seen]))
"""
EDITED = """
    import os, torch, torchtpu
    from torch._decomp import decomposition_table

    scale, aten = float(os.environ["SCALE"]), torch.ops.aten
    if scale:
        decomposition_table[aten.heaviside.default] = lambda x, _: x * torch.tensor(scale)
    x = torch.ones(3).to("tpu")
    function = lambda x: torch.heaviside(x, x)
    function = torch.compile(function) if os.environ["COMPILES"] == "True" else function
    print(function(x).cpu()[0].item(), torch.tpu.stats().compiles)
"""


def test_a_late_trace_keeps_its_dtypes_and_lets_a_finalizer_read_tensors(tmp_path):
    run_python(LATE_TRACES, TORCH_TPU_CACHE_DIR=tmp_path, TORCH_TPU_MODE="strict")
    fused = start_python(LATE_TRACES, TORCH_TPU_CACHE_DIR=tmp_path, TORCH_TPU_MODE="fused")
    total, dtype, seen = json.loads(finish(fused)[0])
    assert (total, dtype) == (6263750.0, "torch.float32")
    assert seen and all(each == [-1.0, "torch.float64"] for each in seen)


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [False, True])
def test_an_edited_decomposition_is_compiled_once(compiles, tmp_path):
    runs = [
        run_python(EDITED, TORCH_TPU_CACHE_DIR=tmp_path, SCALE=scale, COMPILES=compiles)
        for scale in (0, 2, 3, 3)
    ]
    assert runs == ["1.0 1", "2.0 1", "3.0 1", "3.0 0"]


@pytest.fixture
def plan_again(monkeypatch):
    """Plans `heaviside` with a decomposition as a later process would, and gives its step."""
    op = torch.ops.aten.heaviside.default
    x, y = (torch.ones(10007).to("tpu") for _ in range(2))
    assert op not in table.LOWERINGS
    asked, original = [], saved_plans.plan_for
    monkeypatch.setattr(saved_plans, "plan_for", lambda *a: asked.append(a) or original(*a))
    op(x, y)
    ((key, trace),) = asked

    def plan(decomposition):
        monkeypatch.setitem(decomposition_table, op, decomposition)
        saved_plans._in_memory.discard(key)
        return original(key, trace).step

    yield plan
    saved_plans._in_memory.discard(key)


def test_a_step_is_named_by_what_its_decomposition_did(plan_again):
    def reading_a_tensor(x, y):
        assert other.sum().item() == 2  # As a finalizer might.
        return x * 2

    other = torch.ones(2).to("tpu")
    edits = [
        decomposition_table[torch.ops.aten.heaviside.default],
        lambda x, y: x * 2,
        lambda x, y: y * 2,
        lambda x, y: x * 3,
        lambda x, y: x + 2,
        lambda x, y: x * torch.tensor(2.0),
        lambda x, y: x * torch.tensor(3.0),
        lambda x, y: x[:1].expand_as(x) * 2,
        lambda x, y: x[1:2].expand_as(x) * 2,
        lambda x, y: (x * 2, x * 3)[0],
        lambda x, y: (x * 2, x * 3)[1],
    ]
    digests = [plan_again(edit).digest for edit in edits]
    assert len(set(digests)) == len(edits)
    assert plan_again(reading_a_tensor).digest == digests[1]

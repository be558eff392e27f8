"""python -m benchmarks.overheads PROBE [ARGUMENT...]: print one figure that is not a step time."""

import ctypes
import gc
import json
import re
import sys
import timeit
from pathlib import Path

import torch

import torchtpu  # noqa: F401
from benchmarks import measure, models, workloads
from benchmarks.workloads import Contender


def recording():
    """Seconds to record one cached op, over the seconds to run it on tiny CPU tensors."""
    torch.tpu.set_eager_mode("fused")
    timers = []
    for device in ("tpu", "cpu"):
        x, y = (torch.ones(4).to(device) for _ in range(2))
        timers.append(timeit.Timer("x + y", globals={"x": x, "y": y}))
    rounds = [[timer.timeit(5000) for timer in timers] for _ in range(20)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return ours / theirs


def compile_seconds(kind, layers):
    """Everything that Fused compiles for a stack of identical blocks, single ops included."""
    torch.tpu.set_eager_mode("fused")
    model, x = models.transformer(64, int(layers)), torch.randn(4, 32, 64)
    if kind == "training":
        step = workloads.regression(Contender("tpu"), model, x, x)
    else:
        step = workloads.inference(Contender("tpu"), model, x)
    for _ in range(2):
        measure.settle("fused", step)
    return torch.tpu.stats().compile_seconds


def _resident(field="VmRSS"):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _peak_bytes(make_step, contender):
    """Resident memory at a step's peak, beyond what remains once its tensors are deleted."""
    step = make_step()
    measure.settle(contender, step)
    _resident()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    step()
    peak = _resident("VmHWM")
    del step
    gc.collect()
    torch.tpu.empty_cache()
    return peak - _resident()


def training_peak(contender):
    def make_step():
        x = torch.randn(8, 128, 512)
        return workloads.regression(measure.prepare(contender), models.transformer(512, 4), x, x)

    return _peak_bytes(make_step, contender)


def accumulation_peak(contender, micro_batches):
    def make_step():
        device = measure.prepare(contender).device
        model, x = models.mlp(256, 4).to(device), torch.randn(16384, 256).to(device)

        def step():
            model.zero_grad()
            for _ in range(int(micro_batches)):
                model(x).square().mean().backward()
            torch.tpu.synchronize()

        return step

    return _peak_bytes(make_step, contender)


def _resident_at_halves(count, step):
    marks = []
    for index in range(count):
        step(index)
        if (index + 1) % (count // 2) == 0:
            torch.tpu.synchronize()
            torch.tpu.wait_for_compiles()
            marks.append(_resident())
    return marks


def new_scalars(mode):
    """Resident bytes after 50,000 and 100,000 steps, each with scalars of its own."""
    torch.tpu.set_eager_mode(mode)
    x = torch.ones(64, device="tpu")
    return _resident_at_halves(100_000, lambda i: x.mul_(1 / (i + 2)).add_(i * 0.5))


def new_shapes():
    """Resident bytes after 2,500 and 5,000 shapes, each with a program of its own."""
    torch.tpu.set_dynamic_shapes(False)
    return _resident_at_halves(5000, lambda i: (torch.ones(i + 2).to("tpu") * 2).cpu())


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

"""python -m benchmarks.start: whole jobs from an empty cache. Writes docs/starting.md."""

import compileall
import json
import math
import statistics
import sys
import tempfile
import time
from unittest import mock

import torch

from benchmarks import figures
from benchmarks.processes import ROOT, run

JOBS = {
    "sft": "`SFTTrainer` with LoRA",
    "grpo": "`GRPOTrainer`",
    "sampling": "Top-p sampling",
    "beams": "Beam search",
    "generate_batch": "`generate_batch`",
    "whisper": "Whisper-tiny",
    "minilm": "MiniLM",
    "ddim": "DDIM",
    "packed_lstm": "Packed LSTM",
    "gnn": "Graph network",
    "detr": "DETR",
}
_SECONDS_ALLOWED, _SLOW_COMPILE = 900, 0.2


def _seconds_for(work):
    torch.tpu.synchronize()
    start = time.perf_counter()
    work()
    torch.tpu.synchronize()
    return time.perf_counter() - start


def slow_compiler():
    from torchtpu.runtime import compiler

    def slowly(*arguments, original=compiler.compile_function):
        time.sleep(_SLOW_COMPILE)
        return original(*arguments)

    torch.tpu.set_dynamic_shapes(False)
    inputs = [torch.ones(length).to("tpu") for length in range(2, 130)]
    inputs[0].neg().cpu()  # The first compile also imports much of PyTorch and JAX.
    with mock.patch.object(compiler, "compile_function", slowly):
        return _seconds_for(lambda: [x * 2 for x in inputs])


def long_stack():
    scalars = [torch.tensor(float(number)).to("tpu") for number in range(10_000)]
    return _seconds_for(lambda: torch.stack(scalars).cpu())


def first_adamw_step(count):
    shapes = [(8, 8), (8,), (32, 8), (32,), (8, 32)]
    weights = [torch.ones(shapes[number % 5]).to("tpu") for number in range(int(count))]
    for weight in weights:
        weight.grad = torch.ones(weight.shape).to("tpu")
    return _seconds_for(torch.optim.AdamW(weights).step)


def many_programs():
    """The time of an op in a loop over 1,500 programs, over that in a loop over 500."""
    torch.tpu.set_dynamic_shapes(False)
    inputs = [torch.ones(2, length // 40 + 2, length % 40 + 2).to("tpu") for length in range(1500)]

    def seconds_for_each(count):
        times = [_seconds_for(lambda: [x.neg() for x in inputs[:count]]) for _ in range(6)]
        return statistics.median(times[1:]) / count

    return seconds_for_each(1500) / seconds_for_each(500)


def _measure(job):
    def timed(*arguments, **options):
        return run("jobs", job, *arguments, timeout=_SECONDS_ALLOWED, **options)

    with tempfile.TemporaryDirectory() as cache:
        runs = {
            "cpu": timed("cpu"),
            "cold": timed("tpu", cache=cache),
            "warm": timed("tpu", cache=cache),
        }
        if job in ("sft", "minilm"):
            runs["other lengths"] = timed("tpu", 1, cache=cache)
    for name in ("cold", "warm"):
        pairs = zip(runs[name]["results"] or (), runs["cpu"]["results"] or (), strict=True)
        assert all(math.isclose(*pair, rel_tol=2e-3) for pair in pairs), f"{job} disagrees"
    return runs


def _jobs_table(jobs):
    def row(job, runs):
        order = ("cold", "warm", "cpu")
        times = (f"{runs[name]['wall']:.1f} ({runs[name]['cpu']:.1f})" for name in order)
        return [JOBS[job], str(runs["cold"]["compiles"]), *times]

    header = ["", "Programs", "Cold", "Warm", "CPU eager"]
    return figures.table(header, [row(*item) for item in jobs.items()])


def _summary(jobs):
    def ratio(top, bottom, field):
        ratios = (runs[top][field] / runs[bottom][field] for runs in jobs.values())
        return f"{statistics.geometric_mean(ratios):.2f}"

    for field, name in (("wall", "Wall"), ("cpu", "CPU")):
        yield f"{name} time, cold, over CPU eager's", ratio("cold", "cpu", field)
        yield f"{name} time, warm, over CPU eager's", ratio("warm", "cpu", field)
    for job, runs in jobs.items():
        if restart := runs.get("other lengths"):
            yield f"{JOBS[job]}, restarted with other lengths: compiles", str(restart["compiles"])
    one, many = (run("start", "slow_compiler", TORCH_TPU_COMPILE_WORKERS=n) for n in ("1", "16"))
    yield "With a compiler slowed by 200 ms: speed of 16 workers over 1", f"{one / many:.1f}"
    yield "`torch.stack` of 10,000 scalars, seconds", f"{run('start', 'long_stack'):.1f}"
    for count in (1000, 10_000):
        seconds = run("start", "first_adamw_step", count)
        yield f"First AdamW step for {count:,} parameters, seconds", f"{seconds:.1f}"
    yield "Time of an op among 1,500 programs over 500", f"{run('start', 'many_programs'):.2f}"


def main():
    compileall.compile_dir(ROOT / "src", quiet=1)  # As an installed package has bytecode.
    jobs = {job: _measure(job) for job in JOBS}
    parts = [
        f"Measured at commit {figures.commit()} on {figures.describe_machine()}, "
        "with XLA's CPU client.\n",
        _jobs_table(jobs),
        figures.table(["", "Measured"], [list(row) for row in _summary(jobs)]),
    ]
    figures.fill(ROOT / "docs" / "starting.md", "\n".join(parts))


if __name__ == "__main__" and sys.argv[1:]:
    import torchtpu  # noqa: F401

    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
elif __name__ == "__main__":
    main()

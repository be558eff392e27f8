"""What we aim for. A run prints how it compares."""

import statistics

from benchmarks.figures import verdict
from benchmarks.report import CONTENDERS, speedup
from benchmarks.workloads import HOST_BOUND, IN_JAX, NAMES, REAL, SMALL_GPTS, SYNTHETIC

_MODELS = ("gpt", "smollm2", "distilbert")
# The faster contender, the slower one, the workloads, and the least ratio of their speeds.
_SPEEDS = [
    ("capture", "jax", IN_JAX, 0.9),
    ("capture", "cpu", _MODELS, 1.8),
    ("fused", "cpu", _MODELS, 1.6),
    ("fused", "cpu", [name for name in SYNTHETIC if name != "pointwise"], 1.5),
    ("compile", "jax", SYNTHETIC, 0.75),
    *(("compile", "fused", [name], 1) for name in NAMES),
    *(("compile-model", "fused", [name], 1) for name in SMALL_GPTS),
    ("fused", "strict", SYNTHETIC, 2.5),
    ("fused", "strict", ["gpt"], 2),
    ("fused", "cpu", SYNTHETIC, 1.4),
    *(("fused", "cpu", [name], 1) for name in REAL),
    ("strict", "cpu", SYNTHETIC, 0.5),
    ("compile", "cpu", SYNTHETIC, 1.7),
    ("fused", "torch-xla", SYNTHETIC, 3),
]


def verdicts(results):
    steps = results["steps"]
    for faster, slower, workloads, lowest in _SPEEDS:
        if all(slower in steps[name] for name in workloads):
            what = f"Speed of {faster} over {slower}, on {', '.join(workloads)}"
            yield verdict(what, speedup(steps, faster, slower, workloads), lowest)
    host = speedup(steps, "fused", "capture", HOST_BOUND, field="host")
    yield verdict("Host time of a replay over Fused's", host, highest=0.1)
    cold = speedup(steps, "strict", "fused", SYNTHETIC, field="first_steps")
    yield verdict("Time of the first steps, cold: Fused over Strict", cold, highest=1.25)
    peaks = {name: statistics.median(runs) for name, runs in results["peaks"].items()}
    for ours, base, highest in [
        ("capture", "fused", 1.1),
        ("strict", "cpu", 1.15),
        ("fused", "cpu", 1.15),
    ]:
        yield verdict(
            f"Peak memory of {ours} over {base}", peaks[ours] / peaks[base], None, highest
        )
    if results["overheads"]:
        yield from _overheads(results["overheads"])


def _overheads(overheads):
    what = "Time to record an op, over the op on tiny CPU tensors"
    yield verdict(what, overheads["recording"], highest=1)
    for kind, (few, many) in overheads["compile_seconds"].items():
        yield verdict(f"Fused compile time, 24 blocks over 4, {kind}", many / few, highest=2)
    for mode, (one, eight) in overheads["accumulation_peak"].items():
        what = f"Peak memory of 8 micro-batches over 1, {CONTENDERS[mode]}"
        yield verdict(what, eight / one, highest=1.5)
    runs = {f"100,000 steps with new scalars, {m}": v for m, v in overheads["new_scalars"].items()}
    for what, marks in (runs | {"5,000 new shapes": overheads["new_shapes"]}).items():
        yield f"Resident MiB half way and at the end of {what}: {[n >> 20 for n in marks]}"

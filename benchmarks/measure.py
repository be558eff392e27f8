"""python -m benchmarks.measure CONTENDER WORKLOAD: time one pair, and print the result as JSON."""

import json
import statistics
import sys
import time

import torch

from benchmarks import workloads
from benchmarks.workloads import Contender

OURS = ("debug", "strict", "fused", "compile", "compile-model", "capture")
# The fifth is a replay, even where the first is not given to the captured function.
_FIRST_STEPS = 5
_WARM_UP_STEPS, _FEWEST_STEPS, _SECONDS = 3, 5, 1.5


def build(contender, workload):
    if contender == "jax":
        from benchmarks import by_hand

        return by_hand.build(workload)
    return workloads.build(workload, prepare(contender))


def prepare(name):
    if name in OURS:
        import torchtpu  # noqa: F401

        wrappers = {
            "compile": {"compile": torch.compile},
            "compile-model": {"compile_model": torch.compile},
            "capture": {"capture": torch.tpu.capture},
        }
        torch.tpu.set_eager_mode("fused" if name in wrappers else name)
        return Contender("tpu", **wrappers.get(name, {}))
    if name == "torch-xla":
        import torch_xla

        return Contender(torch_xla.device(), end_step=torch_xla.sync)
    if name == "torchax":
        import torchax

        torchax.enable_globally()
        return Contender("jax")
    return Contender("cpu", torch.compile) if name == "inductor" else Contender("cpu")


def timed(step):
    start = time.perf_counter()
    result = step()
    return time.perf_counter() - start, result


def settle(contender, step):
    for _ in range(_WARM_UP_STEPS):
        step()
        if contender in OURS:
            torch.tpu.wait_for_compiles()


def host_time(step):
    """Until all of a step has been handed to an idle device."""
    from torchtpu.native import core

    torch.tpu.synchronize()
    seconds, (result, _) = timed(lambda: (step.start(), core().flush()))
    result.item()
    return seconds


def median_over_a_while(seconds_of_one, seconds):
    times, end = [], time.perf_counter() + seconds
    while len(times) < _FEWEST_STEPS or time.perf_counter() < end:
        times.append(seconds_of_one())
    return statistics.median(times)


def measure(contender, workload):
    step = build(contender, workload)
    first_times, results = zip(*(timed(step) for _ in range(_FIRST_STEPS)), strict=True)
    settle(contender, step)
    measured = {
        "step": median_over_a_while(lambda: timed(step)[0], _SECONDS),
        "first_steps": sum(first_times),
        "results": results,
    }
    if contender in ("fused", "capture") and workload in workloads.HOST_BOUND:
        measured["host"] = median_over_a_while(lambda: host_time(step), _SECONDS / 2)
    if contender in OURS:
        measured["stats"] = torch.tpu.stats()
    return measured


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))

"""Timings, beside the chip's own figures where JAX has them."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from torchtpu import device as tpu
from torchtpu.cli.selftest.checks import MODES, check, normal
from torchtpu.cli.selftest.numbers import training_step

_SECONDS_PER_TIMING = 1.0


def seconds(work: Callable[[], Any], repeats: int = 0) -> float:
    """Ranks must agree on the number of repeats. Otherwise it follows from the time."""

    def timed() -> float:
        start = time.perf_counter()
        kept = work()  # noqa: F841  Fused computes only what is held.
        tpu.synchronize()
        return time.perf_counter() - start

    for _ in range(3):
        timed()
        tpu.wait_for_compiles()
    times = [timed()]
    while len(times) < repeats if repeats else sum(times) < _SECONDS_PER_TIMING:
        times.append(timed())
    return statistics.median(times)


def _beside_the_peak(rate: float, name: str, unit: str, scale: float) -> str:
    from torchtpu.runtime import client, jax_internals

    own = f"{rate / scale:.3g} {unit}"
    core = jax_internals.tpu_core(client.device().device_kind) if tpu.platform() == "tpu" else None
    if core is None:
        return own
    cores = core.chip_version.num_physical_tensor_cores_per_chip
    peak = getattr(core, name) * cores / tpu.get_device_properties().devices_per_chip
    return f"{own}, of the device's {peak / scale:.3g}"


@check("speed of products")
def _products() -> str:
    size, found = 8192 if tpu.platform() != "cpu" else 1024, []
    for dtype in (torch.bfloat16, torch.float32):
        x = normal("tpu", size, size, dtype=dtype)
        rate = 2 * size**3 / seconds(functools.partial(torch.mm, x, x))
        found.append(f"{dtype}: {_beside_the_peak(rate, 'bf16_ops_per_second', 'TFLOP/s', 1e12)}")
    rows = torch.arange(1, 9, dtype=torch.int32).to("tpu") * (size // 8)
    x, experts = x.bfloat16(), normal("tpu", 8, size // 4, size, dtype=torch.bfloat16).mT
    rate = size**3 / 2 / seconds(lambda: torch._grouped_mm(x, experts, rows))
    return "; ".join(
        [*found, f"8 experts: {_beside_the_peak(rate, 'bf16_ops_per_second', 'TFLOP/s', 1e12)}"]
    )


@check("speed of memory")
def _memory() -> str:
    host, large = (
        torch.ones(1 << 24),
        torch.ones(1 << 14, 1 << (10 if tpu.platform() == "cpu" else 14), device="tpu"),
    )
    rate = 2 * large.nbytes / seconds(large.neg)
    upload = host.nbytes / seconds(lambda: host.to("tpu")) / 1e9
    own = _beside_the_peak(rate, "mem_bw_bytes_per_second", "GB/s", 1e9)
    return f"{own}; upload: {upload:.3g} GB/s"


@check("speed of the host")
def _host() -> str:
    tiny, index = torch.ones(4).to("tpu"), torch.ones(300, dtype=torch.long).to("tpu")
    found = [f"one op and a read: {seconds(lambda: (tiny + 1).cpu()) * 1e6:.0f} us"]
    checked = seconds(lambda: [tiny[index] for _ in range(32)][-1].cpu())
    found.append(f"32 checked ops and a read: {checked * 1e6:.0f} us")
    for mode in MODES:
        with tpu.set_eager_mode(mode):
            found.append(f"training step, {mode}: {seconds(training_step('tpu')) * 1e3:.3g} ms")
    return "; ".join(found)

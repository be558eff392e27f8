"""Memory figures, with `torch.cuda`'s names.

*Allocated* bytes are those of live tensors' storages, computed yet or not. *Active* bytes are
those of the device buffers that exist. *Reserved* is the larger of the two.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from torchtpu.device.properties import get_device_properties
from torchtpu.device.selection import Device, check_device, init
from torchtpu.native import core

_SUMMARY = (
    ("Allocated, MiB", "allocated_bytes", 2**20, 1),
    ("Active, MiB", "active_bytes", 2**20, 1),
    ("Reserved, MiB", "reserved_bytes", 2**20, 1),
    ("Storages", "allocation", 1, 0),
)

_fraction = 1.0


def memory_stats(device: Device = None) -> dict[str, Any]:
    check_device(device)
    init()
    return dict(torch.accelerator.memory_stats(0))


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in memory_stats(device).items():
        *path, last = key.split(".")
        functools.reduce(lambda part, name: part.setdefault(name, {}), path, nested)[last] = value
    return nested


def memory_allocated(device: Device = None) -> int:
    return int(memory_stats(device)["allocated_bytes.all.current"])


def max_memory_allocated(device: Device = None) -> int:
    return int(memory_stats(device)["allocated_bytes.all.peak"])


def memory_reserved(device: Device = None) -> int:
    return int(memory_stats(device)["reserved_bytes.all.current"])


def max_memory_reserved(device: Device = None) -> int:
    return int(memory_stats(device)["reserved_bytes.all.peak"])


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """A table of the present and the peak figures. `abbreviated` changes nothing."""
    figures, (_, total) = memory_stats(device), mem_get_info(device)
    lines = [f"tpu memory: {total / 2**20:,.0f} MiB", f"{'':<18}{'Now':>14}{'Peak':>14}"]
    for name, key, unit, digits in _SUMMARY:
        cells = (
            f"{figures[f'{key}.all.{at}'] / unit:>14,.{digits}f}" for at in ("current", "peak")
        )
        lines.append(f"{name:<18}{''.join(cells)}")
    return "\n".join([*lines, f"Out-of-memory errors: {figures['num_ooms']}\n"])


def reset_peak_memory_stats(device: Device = None) -> None:
    check_device(device)
    init()
    torch.accelerator.reset_peak_memory_stats(0)


def reset_accumulated_memory_stats(device: Device = None) -> None:
    check_device(device)
    init()
    torch.accelerator.reset_accumulated_memory_stats(0)


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Free and total bytes."""
    check_device(device)
    return torch.accelerator.get_memory_info(0)


def empty_cache() -> None:
    """Return the buffers of deleted tensors now, and not at the next launch."""
    torch.accelerator.empty_cache()


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Raise `torch.OutOfMemoryError` beyond this share of the device's memory."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid memory fraction {fraction}. It must be between 0 and 1.")
    global _fraction
    total, _fraction = get_device_properties(device).total_memory, fraction
    core().set_memory_size(total, int(total * fraction))


def get_per_process_memory_fraction(device: Device = None) -> float:
    check_device(device)
    return _fraction


@contextlib.contextmanager
def unlimited() -> Iterator[None]:
    """For buffers that hold no data. The peak figures start again afterwards."""
    core().set_memory_size(get_device_properties().total_memory, sys.maxsize)
    try:
        yield
    finally:
        set_per_process_memory_fraction(_fraction)
        reset_peak_memory_stats()

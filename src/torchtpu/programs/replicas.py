"""Compiles a program that has a partition on each of several ranks, through the disk cache."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from torchtpu.cache import disk
from torchtpu.runtime import client, compiler, jax_internals, partitions, user_options
from torchtpu.runtime.events import Event
from torchtpu.runtime.platform import platform
from torchtpu.runtime.statistics import totals


def executable(
    name: int,
    lower: Callable[[Any], compiler.Lowered],
    devices: Sequence[Any],
    tell: Callable[[bool], Event],
    given: user_options.Options = (),
) -> Any:
    """`lower` gets this rank's device, and `tell` whether the program is on disk. One rank of a
    host compiles, and the others then load."""
    # A TPU's program depends on where its chips lie.
    key = name, len(devices) if devices[0].platform == "cpu" else [each.id for each in devices]
    totals.first_launches += 1
    with disk.turn_to_compile(key), tell(disk.has(key)).timed():
        if found := disk.load(key, devices):
            totals.programs["loaded"] += 1
            return found[0]
        start = time.perf_counter()
        program, options, _ = lower(client.device())
        module = program.compiler_ir("stablehlo")
        if len(devices) > 1:
            module = partitions.over(len(devices), program, platform())
        compiled = jax_internals.compile_on(module, options | dict(given), devices)
        totals.programs["compiled"] += 1
        totals.compile_seconds += time.perf_counter() - start
        disk.store(key, compiled)
        return compiled

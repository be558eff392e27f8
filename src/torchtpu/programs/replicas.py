"""Compiles a program that has a replica on each of several ranks, through the disk cache."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from torchtpu.cache import disk
from torchtpu.runtime import client, compiler, events, jax_internals, origins, user_options
from torchtpu.runtime.statistics import totals


def executable(
    name: int,
    lower: Callable[[Any], compiler.Lowered],
    devices: Sequence[Any],
    given: user_options.Options = (),
) -> Any:
    """`lower` gets this rank's device. One rank of a host compiles, and the others then load."""
    # A TPU's program depends on where its chips lie.
    key = name, len(devices) if devices[0].platform == "cpu" else [each.id for each in devices]
    totals.first_launches += 1
    with disk.turn_to_compile(key):
        if found := disk.load(key, devices):
            totals.programs["loaded"] += 1
            return found[1]
        start = time.perf_counter()
        program, options, _ = lower(client.device())
        event = events.here(events.Kind.COMPILE, "collectives", "it is new", origins.of_op(0))
        events.tell(event)
        with event.timed():
            compiled = jax_internals.compile_replicas(program, options | dict(given), devices)
        totals.programs["compiled"] += 1
        totals.compile_seconds += time.perf_counter() - start
        disk.store(key, None, compiled)
        return compiled

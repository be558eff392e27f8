"""Connects the C++ core to the planner and the runtime, at the device's first use."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload

from torchtpu.device import ending
from torchtpu.graph import captured, signature, views
from torchtpu.graph.rules import rule_for
from torchtpu.native import core
from torchtpu.native.protocol import Hooks
from torchtpu.ops.kit import table
from torchtpu.planning import fallback, known_values, planner
from torchtpu.programs import calls, optimizer_steps, tiers
from torchtpu.runtime import client, environment, errors, events, platform, transfers
from torchtpu.shapes import policy, repadding

_MOST_BYTES_AHEAD_ON_CPU = 32 << 20
_lock = threading.Lock()


def start() -> None:
    with _lock:
        _start_once()


@functools.cache
def _start_once() -> None:
    environment.check_settings()
    core().set_memory_size(client.total_memory(), client.total_memory())
    # An idle accelerator costs more than an idle CPU client, whose memory is the host's.
    is_cpu = platform.is_plain_cpu()
    core().set_most_bytes_ahead(_MOST_BYTES_AHEAD_ON_CPU if is_cpu else client.total_memory() // 4)
    core().set_has_tpu_limits(platform.has_tpu_limits())
    core().set_hooks(_hooks)
    core().claim("aten", sorted(claimed_ops()))
    optimizer_steps.watch()
    ending.watch()


@functools.lru_cache(maxsize=4096)
def _find_operator(name: str, overload: str) -> OpOverload:
    namespace, packet = name.split("::")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    return op


_hooks = Hooks(
    find_operator=_find_operator,
    describe_parameters=signature.describe_parameters,
    describe_view=views.describe,
    may_compute_known=known_values.applies,
    make_plan=calls.noting(planner.make_plan),
    run_unclaimed=fallback.run_unclaimed,
    plan_replay=captured.plan,
    pad_buffer=repadding.pad_buffer,
    note_ids=policy.note_ids,
    choose_executable=tiers.choose_executable,
    note_cut=lambda count, why: events.note(events.Kind.CUT, f"after {count} ops", why),
    upload=transfers.upload,
    download=transfers.download,
    begin_download=transfers.begin_download,
    bytes_on_device=client.bytes_on_device,
    explain=errors.explain,
)


def hooks() -> Hooks:
    return _hooks


@contextlib.contextmanager
def replaced_hooks(**changes: Callable[..., Any]) -> Iterator[None]:
    """The ops recorded within the block, and only those, are launched through these hooks."""

    def switch_to(chosen: Hooks) -> None:
        global _hooks
        try:
            core().synchronize()
        finally:
            core().forget_executables()
            core().set_hooks(_hooks := chosen)

    previous = _hooks
    try:
        switch_to(dataclasses.replace(previous, **changes))
        yield
    finally:
        switch_to(previous)


@functools.cache
def claimed_ops() -> set[str]:
    """Ops with a CPU kernel, which PyTorch cannot compose of others, and ops with our own rule."""

    def registered(key: str) -> set[str]:
        return set(torch._C._dispatch_get_registrations_for_dispatch_key(key))

    # Claiming an implicit composite would hide its parts from autograd.
    implicit = registered("CompositeImplicitAutograd")
    ours = {*table.LOWERINGS, *table.STEPWISE}
    names = (registered("CPU") - implicit) | {op.name() for op in ours}
    families = {op._schema.name for op in ours}
    for name in registered("CompositeExplicitAutograd") - names - implicit:
        family, _, overload = name.partition(".")
        is_variant = family in families or family.removesuffix("_") in families
        if is_variant and rule_for(_find_operator(family, overload)).op in ours:
            names.add(name)
    return {name for name in names - registered("PrivateUse1") if name.startswith("aten::")}

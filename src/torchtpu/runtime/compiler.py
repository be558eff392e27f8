"""Turns a JAX function into an XLA executable for this process's device."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from torchtpu.runtime import client
from torchtpu.runtime.statistics import totals

# Otherwise XLA drops a rounding to bfloat16 that the program asked for.
_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}
# The CPU's older emitters compile a third faster.
_PLATFORM_OPTIONS: dict[str, dict[str, Any]] = {"cpu": {"xla_cpu_use_fusion_emitters": False}}


def lower(
    function: Callable[..., Any],
    arguments: Sequence[jax.ShapeDtypeStruct],
    donated: Sequence[int],
    device: Any,
) -> jax.stages.Lowered:
    sharding = jax.sharding.SingleDeviceSharding(device)
    jitted = jax.jit(
        function,
        in_shardings=sharding,
        out_shardings=sharding,
        donate_argnums=tuple(donated),
        keep_unused=True,
    )
    with client.pinned_settings():
        return jitted.lower(*arguments)


def compile_function(
    function: Callable[..., Any], arguments: Sequence[jax.ShapeDtypeStruct], donated: Sequence[int]
) -> Any:
    start = time.perf_counter()
    try:
        lowered = lower(function, arguments, donated, client.device())
        options = _OPTIONS | _PLATFORM_OPTIONS.get(client.device().platform, {})
        return lowered.compile(options).runtime_executable()
    finally:
        totals.compile_seconds += time.perf_counter() - start

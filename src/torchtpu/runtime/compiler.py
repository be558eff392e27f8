"""Turns a JAX function into an XLA executable for this process's device."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from torchtpu.runtime import client
from torchtpu.runtime.statistics import totals

# Otherwise XLA drops a rounding to bfloat16 that the program asked for.
_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
# The CPU's older emitters start faster. The newer ones compile identical kernels only once.
_SMALL_CPU_PROGRAM_OPTIONS = {"xla_cpu_use_fusion_emitters": False}
_SMALL_PROGRAM_EQUATIONS = 40


def lower(
    function: Callable[..., Any],
    arguments: Sequence[jax.ShapeDtypeStruct],
    donated: Sequence[int],
    device: Any,
) -> tuple[jax.stages.Lowered, dict[str, Any]]:
    """The program, and the options to compile it with."""
    placement: dict[str, Any] = dict.fromkeys(
        ("in_shardings", "out_shardings"), jax.sharding.SingleDeviceSharding(device)
    )
    with client.pinned_settings(), jax.default_device(device):
        jitted = jax.jit(function, donate_argnums=donated, keep_unused=True, **placement)
        traced = jitted.trace(*arguments)
        lowered = traced.lower()
    if device.platform != "cpu":
        return lowered, _OPTIONS
    is_small = len(traced.jaxpr.eqns) <= _SMALL_PROGRAM_EQUATIONS
    return lowered, _OPTIONS | _CPU_OPTIONS | (_SMALL_CPU_PROGRAM_OPTIONS if is_small else {})


def compile_function(
    function: Callable[..., Any], arguments: Sequence[jax.ShapeDtypeStruct], donated: Sequence[int]
) -> Any:
    start = time.perf_counter()
    try:
        lowered, options = lower(function, arguments, donated, client.device())
        return lowered.compile(options).runtime_executable()
    finally:
        totals.compile_seconds += time.perf_counter() - start
